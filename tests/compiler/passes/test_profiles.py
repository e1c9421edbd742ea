"""Dynamic models: the variants that they get with profiles and without, and which serves each size."""

import functools
import itertools
import json

import numpy as np
import onnx
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st

import tcsched
from tcsched._base.conditions import holds
from tcsched._base.errors import Refused
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.partition.choice import choose_configs
from tcsched._compiler.partition.variants import MOST_VARIANTS, condition_of
from tcsched._compiler.passes import prepare
from tcsched._kernels.configs.rank import estimate_seconds
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.run import run_model
from tcsched._runtime.model.usage import memory_of, variant_of
from tcsched._search.strategy.choice import choose
from tcsched._tools.cli.main import main
from tcsched._tools.targets import ModelOptions, workloads_of
from tcsched._tools.tune import grouped_workloads
from tests.compiler.passes.models import A100, const, integers, model, named, op, reals
from tests.compiler.passes.test_attention import eager, half
from tests.search.log.records import config, lines, record, write

W = integers(128, 32)
SMALL, LARGE = config(16, block_n=32, warps_m=1, warps_n=1, split_k=2), config(128, block_n=32)


def layer(weight=W):
    return model(lambda x: op.matmul(x, const(weight)), (("batch", "length", len(weight)), "float16"))


def attention():
    def body(q, k, v, mask):
        q, k, v = (op.permute_dims(each, [0, 2, 1, 3]) for each in (q, k, v))
        scores = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) + mask
        return op.permute_dims(op.matmul(op.nn.softmax(scores), v), [0, 2, 1, 3])

    shapes = ("b", "new", 8, 64), ("b", "all", 8, 64), ("b", "all", 8, 64), ("b", 1, 1, "all")
    return model(body, *((shape, "float16") for shape in shapes))


@functools.cache
def planned(make, *profiles):
    compilation = Compilation(A100, tvm.target.Target("llvm"), None, profiles=list(map(dict, profiles)))
    choose_configs(prepare(make()), compilation)
    (site,) = compilation.planned
    return site.variants, compilation.choices


def serving(variants, **extents):
    (variant,) = (each for each in variants if holds(condition_of(each.boxes), extents))
    return variant


def slowdown(variants, choices, **extents):
    variant = serving(variants, **extents)
    workload = variant.workload.resized(**extents)
    return estimate_seconds(workload, A100, choices[variant.workload].config) / choose(workload.at(), A100).seconds


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Compiled with a log of static shapes."""
    folder = tmp_path_factory.mktemp("profiles")
    records = record(SMALL, workload="dense:m=6,n=32,k=128"), record(LARGE, workload="dense:m=600,n=32,k=128")
    profiles = [{"x": (2, 3, 128)}, {"x": "4x150x128"}]
    return tcsched.compile(layer(), "a100", folder / "model.so", log=write(folder / "log", *records), profiles=profiles)


def test_each_profile_gets_the_config_that_its_static_shape_was_tuned_to(tuned):
    assert tuned.report["profiles"] == [{"batch": 2, "length": 3}, {"batch": 4, "length": 150}]
    served = {tuple(op["profiles"]): (op["config"], op["origin"], op["log"]) for op in tuned.report["ops"]}
    assert (served[0,], served[1,]) == ((SMALL, "measured", "user"), (LARGE, "measured", "user"))
    assert tuned.report["log"] == {"hits": 2, "shipped_hits": 0, "misses": 0}


@pytest.mark.parametrize(("shape", "wanted"), [((2, 3), SMALL), ((1, 7), SMALL), ((4, 150), LARGE), ((1, 555), LARGE)])
def test_the_library_launches_the_nearest_profiles_kernel(tuned, shape, wanted):
    manifest, x = read_manifest(tuned.path), integers(*shape, 128)
    assert variant_of(manifest, manifest.calls[-1], {"batch": shape[0], "length": shape[1]})["config"] == wanted
    run = run_model(tuned.path, {"x": x}, "emulator")
    np.testing.assert_array_equal(*run.outputs.values(), x.astype(float) @ W)
    (spec,) = (op["workload"] for op in tuned.report["ops"] if op["config"] == wanted)
    assert set(run.launches) >= {launch.name for launch in tcsched.build(spec, "a100", wanted).launches}


def test_the_workspace_of_a_small_variant_does_not_grow_with_sizes_that_it_never_serves(tuned):
    rows = 100_000
    workspace = memory_of(read_manifest(tuned.path), {"batch": 1, "length": rows})["workspace"]
    assert 0 <= workspace - rows * 32 * 2 < 2**20


@pytest.mark.slow
def test_a_log_of_dynamic_workloads_still_serves_a_model_without_profiles(tmp_path):
    specs = [f"dense:m={m},n=32,k=128,dynamic=m" for m in (16, 256, 4096)]
    log = write(tmp_path / "log", *(record(LARGE, workload=spec) for spec in specs))
    with tcsched.strategy.pin("dense", "mma"):
        report = tcsched.compile(layer(), "a100", tmp_path / "model.so", log=log).report
    assert [op["workload"] for op in report["ops"] if op["log"] == "user"] == specs
    assert report["kernels"] < len(report["ops"])  # variants with one config share a kernel


def long_layer():
    return layer(np.zeros((3072, 768), "float16"))


@pytest.mark.slow
def test_the_defaults_cover_the_range_from_a_single_row():
    variants, choices = planned(long_layer)
    assert variants[0].workload.m == 1 and len(variants) <= MOST_VARIANTS
    assert max(slowdown(variants, choices, m=m) for m in (1, 8, 64, 300, 512, 2048, 16384)) < 1.2


@pytest.mark.slow
def test_one_query_against_many_keys_is_not_served_as_a_square_of_that_area():
    variants, choices = planned(attention)
    assert slowdown(variants, choices, b=1, seq_q=1, seq_kv=4096) < 1.2
    assert serving(variants, b=1, seq_q=1, seq_kv=4096) != serving(variants, b=1, seq_q=64, seq_kv=64)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.tuples(*[st.integers(0, 5000)] * 3))
def test_each_size_has_one_variant_and_each_profile_its_own(sizes):
    profiles = [{"b": 1, "new": 1, "all": 900}, {"b": 3, "new": 30, "all": 30}, {"b": 3, "new": 31, "all": 30}]
    variants, _ = planned(attention, *(tuple(each.items()) for each in profiles))
    keys = ("b", "seq_q", "seq_kv")
    assert serving(variants, **dict(zip(keys, sizes, strict=True)))
    for number, profile in enumerate(profiles):
        assert serving(variants, **dict(zip(keys, profile.values(), strict=True))).profiles == (number,)


def decoder():
    def body(q, k, v):
        new, total = q.ty.shape[2], k.ty.shape[2]
        queries = named(op.expand_dims(named(op.arange(total - new, total, 1, "int64")), 1))
        visible = named(op.less_equal(named(op.arange(0, total, 1, "int64")), queries))
        return eager(q, k, v, lambda scores: op.where(visible, scores, half(-np.inf)))

    return model(body, *((("b", 2, length, 8), "float16") for length in ("new", "all", "all")))


def products():
    return model(op.matmul, (("b", "new", 64), "float16"), (("b", 64, "all"), "float16"))


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        *itertools.product([attention, products], [(1, 1, 40), (1, 24, 24), (3, 1, 1), (2, 5, 16)]),
        *itertools.product([decoder], [(1, 24, 24), (2, 5, 16)]),
    ],
)
def test_a_profile_is_tuned_as_the_workload_of_the_static_model(make, sizes, tmp_path):
    mod, by_name = make(), dict(zip(("b", "new", "all"), sizes, strict=True))
    shapes = {
        each.name: [by_name.get(getattr(dim, "name", None)) or int(dim) for dim in each.ty.shape.values]
        for each in mod["main"].params
    }
    ((static, _),) = workloads_of(mod, A100, ModelOptions(shapes))
    assert grouped_workloads(mod, A100, ModelOptions(profiles=[shapes])) == [[(static, 1)]]
    ((dynamic, _),) = workloads_of(mod, A100, ModelOptions(profiles=[shapes]))
    log = write(tmp_path / "log", record(choose(static, A100).config, workload=str(static)))
    assert dynamic.dynamic and choose(dynamic, A100, log).log == "user"


@pytest.mark.parametrize(("new", "past"), [(1, 40), (8, 8)])
def test_the_log_of_a_static_decoder_serves_the_dynamic_one(new, past, tmp_path):
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 23]>
        step (float16[1, 2, new, 8] x, float16[1, 2, past, 8] cache) => (float16[1, 2, new, 8] y) {
            y, keys, values = Attention<is_causal = 1>(x, x, x, , cache, cache)
        }
    """)
    shapes = {"x": (1, 2, new, 8), "cache": (1, 2, past, 8)}
    ((static, _),) = workloads_of(source, A100, ModelOptions(shapes))
    ((dynamic, _),) = workloads_of(source, A100, ModelOptions(profiles=[shapes]))
    log = write(tmp_path / "log", record(choose(static, A100).config, workload=str(static)))
    assert dynamic.causal == "bottom_right" and choose(dynamic, A100, log).log == "user"


def bounded():
    mod = model(
        lambda x, y, z: op.matmul(x + y, const(W)) * op.sum(z), *[(("n", 128), "float16")] * 2, (("p",), "float16")
    )
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 64})
    return mod


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ([{"xs": (1, 128)}], "unknown model input 'xs'"),
        ([{"x": (1,), "z": (1,)}], r"input 'x' has 2 axes \(nx128\), but the shape given has 1"),
        ([{"x": (65, 128), "z": (1,)}], "the axis n has size 65, and the model is compiled for 1 to 64"),
        ([{"x": (0, 128), "z": (1,)}], "the axis n has size 0"),
        ([{"x": (1, 64), "z": (1,)}], "the model fixes axis 1 of 'x' at 128"),
        (["x=1x128,y=2x128,z=1"], "inputs 'x' and 'y' share the axis 'n', but it is given as 1 and 2"),
        (["x=1x128,x=2x128"], "input 'x' is given two shapes"),
        ([{"x": (1, 128)}], "the axis p of 'z' has no size"),
        (["x=1..8x128,z=1"], "has the range n:1..8, where one size is needed"),
        (["32x128"], "cannot read the shape '32x128'"),
        ([(32, 128)], "profiles is a list of inputs' shapes"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(profiles, message, tmp_path):
    with pytest.raises(Refused, match=message):
        tcsched.compile(bounded(), "a100", tmp_path / "model.so", profiles=profiles)


@pytest.mark.parametrize(
    "text",
    ["x=5x128,z=3", "y=5,128,z=3", " z=3; x=(5, 128) ", "x=5×128 y=5x128 z=3", "z = 3, x = 5 X 128", "z=3,x=5*128,"],
)
def test_a_profile_names_inputs_that_share_an_axis_once_in_any_spelling(text):
    assert [workload.m for workload, _ in workloads_of(bounded(), A100, ModelOptions(profiles=[text]))] == [5]


def test_a_profile_may_have_an_empty_cache():
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        step (float16[past, 16] cache, float16[new, 16] x, float16[16, 8] w) => (float16[?, 8] y) {
            all = Concat<axis = 0>(cache, x)
            y = MatMul(all, w)
        }
    """)
    found = workloads_of(source, A100, ModelOptions({"cache": "0..99x16"}, ["cache=0x16,x=9x16"]))
    assert [workload.m for workload, _ in found] == [9]


def test_a_profile_needs_a_model():
    with pytest.raises(Refused, match="--profile applies to models"):
        workloads_of("bert", A100, ModelOptions(profiles=["x=1x1"]))


@pytest.mark.slow
def test_the_pipeline_takes_profiles(tmp_path):
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
    pipeline = tcsched.pipeline(profiles=[{"x": (3, 7, 128)}])
    tvm.compile(layer(), target, relax_pipeline=pipeline).export_library(str(tmp_path / "model.so"))
    (variants,) = read_manifest(tmp_path / "model.so").variants.values()
    assert "dense:m=21,n=32,k=128,dynamic=m" in [each["workload"] for each in variants]


@pytest.mark.slow
def test_the_commands_take_profiles_for_an_onnx_model_with_open_axes(tmp_path, monkeypatch, capsys):
    def run(*words):
        assert main(list(words)) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    source = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        " layer (float16[rows, 128] x) => (float16[rows, 32] y) {y = MatMul(x, w)}"
    )
    source.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(source, "layer.onnx")
    options = "layer.onnx", "--gpu", "a100", "--profile", "x=3x128", "--profile", "x=200x128"
    assert "--profile x=3x128 --profile x=200x128 --log tuned.jsonl" in run("compile", *options)

    options += "--log", "tuned.jsonl"
    run("tune", *options, "--trials", "1")
    assert {each["workload"] for each in lines(tmp_path / "tuned.jsonl")} == {
        f"dense:m={m},n=32,k=128" for m in (3, 200)
    }
    summary = run("compile", *options, "--check", "--verbose")
    assert "(1) rows = 200: of its configs, 1 from your log" in summary and "tcsched tune" not in summary
    for command in ("explain", "bench"):
        specs = [each["workload"] for each in json.loads(run(command, *options, "--json"))["ops"]]
        assert specs == [f"dense:m={m},n=32,k=128,dynamic=m" for m in (3, 200)]
    for words, rows in (((), 3), (("--profile", "x=200x128"), 200)):
        assert json.loads(run("bench", "model.so", *words, "--json"))["model"]["sizes"] == {"rows": rows}


@pytest.mark.slow
def test_attention_is_right_on_each_side_of_its_variants_bounds(tmp_path):
    def shapes(b, new, total):
        return {"x": (b, new, 8, 64), "y": (b, total, 8, 64), "z": (b, total, 8, 64), "u": (b, 1, 1, total)}

    bounded = attention()
    bounded["main"] = bounded["main"].with_attr("tir_var_upper_bound", {"b": 2, "new": 20, "all": 1024})
    compiled = tcsched.compile(bounded, "a100", tmp_path / "model.so", profiles=[shapes(1, 1, 1000)])
    assert next(op for op in compiled.report["ops"] if op["profiles"])["config"]["split_k"] > 1
    with tcsched.load(compiled.path, device="emulator") as loaded:
        for sizes in ((1, 1, 1000), (2, 2, 1024), (1, 20, 700), (2, 3, 5)):
            inputs = {name: reals(*shape, seed=ord(name)) / 4 for name, shape in shapes(*sizes).items()}
            q, k, v, mask = (each.astype(float) for each in inputs.values())
            weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) + mask)
            wanted = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
            np.testing.assert_allclose(*loaded(inputs).values(), wanted, atol=1e-3)
