"""Models compiled for real, exported, and run by TVM's own runtime on the mock driver."""

import ctypes
import shutil
import sys

import numpy as np
import pytest
import tvm
from tvm import relax

import tcsched
from tcsched._compiler.check.references import execute
from tcsched._cuda.fatbin import fatbin
from tcsched._runtime.model.run import run_model
from tcsched._tvm.tensors import dltensor_address
from tcsched.emulator._driver import call_on_mock_driver, launch_counts, run_on_mock_driver
from tests.compiler.frontend.support import Net
from tests.compiler.passes.models import const, integers, model, named, nn, op, reals

X, W, BIAS = integers(24, 256), integers(256, 40, seed=1), integers(40)
LAYER_SPEC = "dense:m=24,n=40,k=256,epilogue=bias+relu"
LAYER_OUTPUT = np.maximum(X.astype(float) @ W + BIAS, 0)


def layer(x):
    return nn.relu(op.matmul(x, const(W)) + const(BIAS))


def outputs(compiled, **inputs):
    return list(compiled(inputs, device="emulator").values())


def _conv(x, weight):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows.astype(float), weight.astype(float))


def test_a_residual_network_runs_in_one_launch_for_each_gemm(tmp_path):
    stem_weight, weight, head = reals(16, 3, 3, 3) / 4, reals(16, 16, 3, 3) / 12, reals(16, 10)
    norm, bias = [abs(reals(16, seed=seed)) + 0.5 for seed in range(4)], reals(1, 16, 1, 1)

    def network(x):
        stem = nn.conv2d(x, const(stem_weight), padding=1)
        y = named(nn.max_pool2d(nn.relu(nn.batch_norm(stem, *map(const, norm), axis=1, training=False)[0]), 2, 2))
        y = nn.relu(nn.conv2d(y, const(weight), padding=1) + const(bias) + y)
        return op.matmul(op.reshape(nn.adaptive_avg_pool2d(y, 1), (2, 16)), const(head))

    def in_float64(x):
        gamma, beta, mean, variance = (each.astype(float).reshape(16, 1, 1) for each in norm)
        y = np.maximum((_conv(x, stem_weight) - mean) / np.sqrt(variance + 1e-5) * gamma + beta, 0)
        y = y.reshape(2, 16, 6, 2, 6, 2).max((3, 5))
        return np.maximum(_conv(y, weight) + bias + y, 0).mean((2, 3)) @ head

    x = reals(2, 3, 12, 12)
    mod = model(network, x)
    compiled = tcsched.compile(mod, "t4", tmp_path / "net.so")
    assert compiled.report["tensor_core_share"] == 1
    assert compiled.report["macs"] == 2 * (144 * 16 * 27 + 36 * 16 * 144 + 160)
    run = run_model(compiled.path, {"x": x}, "emulator")
    np.testing.assert_allclose(run.outputs["output"], in_float64(x), atol=0.02)
    assert sum(count for name, count in run.launches.items() if name.startswith("tcsched_")) == 3
    assert sum(run.launches.values()) <= 7


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["t4", "h100"])
def test_one_library_serves_every_image_size(tmp_path, gpu):
    first, second = integers(8, 3, 3, 3, limit=1), integers(8, 8, 3, 3, limit=1)

    def network(x):
        y = named(nn.relu(nn.conv2d(x, const(first), strides=2, padding=1)))
        return nn.conv2d(y, const(second), padding=1) + y

    compiled = tcsched.compile(model(network, ((1, 3, "h", "w"), "float16")), gpu, tmp_path / "net.so")
    assert compiled.report["tensor_core_share"] == 1
    for height, width in ((1, 1), (9, 14), (300, 211)):
        x = integers(1, 3, height, width)
        y = np.maximum(_conv(x, first)[:, :, ::2, ::2], 0)
        np.testing.assert_array_equal(outputs(compiled, x=x)[0], _conv(y, second) + y)


def test_what_is_declined_keeps_its_precision(tmp_path):
    above_one = np.full((80, 80), 1 + 2**-12, "float32")
    image = np.full((1, 8, 4, 4), 1 + 2**-12, "float32")
    # In float16, the first half of this sum is infinite.
    halves = np.repeat([[8, -8]], 2048, axis=1).repeat(16, axis=0).astype("float16")
    eights = np.full((4096, 16), 8, "float16")

    def body(x, y, z):
        identity = const(np.eye(80), "float32")
        return (
            op.matmul(x, identity),
            nn.conv2d(y, const(np.eye(8).reshape(8, 8, 1, 1), "float32")),
            op.matmul(x - const(1, "float32") + const(1024, "float32") * x, const(np.eye(80), "float16"), "float32"),
            op.matmul(z, const(eights)),
            nn.conv1d(op.reshape(z, (1, 16, 4096)), const(eights.T.reshape(16, 1, 4096)), groups=16),
            op.mean(op.abs(z) * const(64, "float16"), 1),
            op.astype(op.matmul(op.astype(x, "bfloat16"), op.astype(identity, "bfloat16")), "float32"),
        )

    mod = model(body, above_one, image, halves)
    with tcsched.strategy.bar("dense", "mma"), tcsched.strategy.bar("dense", "wmma"):
        compiled = tcsched.compile(mod, "a100", tmp_path / "declined.so")
    ops = compiled.report["ops"]
    assert compiled.report["tensor_core_share"] == 0
    assert {each["implementation"] for each in ops} == {"tvm"}
    words = ("float32 × float32", "float32 × float32", "float32 × float16", "barred", "depthwise", "bfloat16")
    assert all(word in each["reason"] for word, each in zip(words, ops, strict=True))
    found = outputs(compiled, x=above_one, y=image, z=halves)
    assert [np.unique(each).tolist() for each in found] == [
        [1.000244140625],
        [1.000244140625],
        [1024.25 + 2**-12],
        [0],
        [0],
        [512],
        [1],
    ]
    assert [str(each.dtype) for each in found[3:6]] == ["float16"] * 3


@pytest.mark.parametrize(
    ("gpu", "config"),
    [
        ("a100", {"template": "mma", "block_m": 128, "block_n": 128, "block_k": 64, "stages": 3, "split_k": 2}),
        ("h100", {"template": "wgmma"}),
    ],
)
def test_the_library_holds_exactly_the_kernel_whatever_its_launches_need(tmp_path, gpu, config):
    kernel = tcsched.build(LAYER_SPEC, gpu, config)
    assert kernel.launches[0].shared_bytes > 48 * 1024 or gpu == "h100"
    with tcsched.strategy.register("dense", "chosen", config=kernel.config, priority=1000):
        compiled = tcsched.compile(model(layer, X), gpu, tmp_path / "layer.so")
    library = compiled.path.read_bytes()
    assert fatbin(kernel.ptx, kernel.cubin, kernel.gpu.arch) in library
    assert b"__global__" not in library
    run = run_model(compiled.path, {"x": X}, "emulator")
    np.testing.assert_array_equal(run.outputs["output"], LAYER_OUTPUT)
    clearing = [each["name"] for each in compiled.report["fallback"] if each["operators"] == ["zeros"]]
    assert len(clearing) == kernel.launches[0].uses_counters
    assert run.launches == dict.fromkeys([*clearing, *(launch.name for launch in kernel.launches)], 1)


def _run_at_sizes(path, inputs):
    library, results = tvm.runtime.load_module(path), []
    for x in inputs:
        before = launch_counts()
        results.append((execute(library, tvm.cuda(), [x])[0], set(launch_counts() - before)))
    return results


@pytest.mark.slow
def test_one_library_runs_every_batch_and_length(tmp_path):
    weight = integers(16, 16, limit=1)

    def body(x):
        y = named(op.matmul(x, const(weight)))
        scores = op.clip(op.matmul(y, op.permute_dims(x, [0, 2, 1])), -1, 1)
        return op.abs(op.matmul(scores, x))

    compiled = tcsched.compile(model(body, (("batch", "length", 16), "float16")), "a100", tmp_path / "dynamic.so")
    assert compiled.report["tensor_core_share"] == 1
    inputs = [integers(*sizes, 16, limit=1) for sizes in ((1, 1), (3, 7), (2, 65), (9, 250))]
    results = call_on_mock_driver("a100", _run_at_sizes, str(compiled.path), inputs)
    for x, (found, _) in zip(inputs, results, strict=True):
        x = x.astype(float)
        np.testing.assert_array_equal(found, abs((x @ weight @ x.transpose(0, 2, 1)).clip(-1, 1) @ x))
    assert [sum("dense" in name for name in names) for _, names in results] == [1] * len(inputs)


def test_float16_functions_compile_in_the_fallback(tmp_path):
    def body(x):
        functions = (
            nn.gelu,
            nn.gelu_tanh,
            nn.silu,
            op.erf,
            op.tanh,
            op.exp,
            op.sin,
            op.round,
            op.atan,
            op.sinh,
            nn.softmax,
        )
        positive = named(op.abs(x) + const(1, "float16"))
        return (*(f(x) for f in functions), op.rsqrt(positive), op.log(positive), op.power(positive, x))

    assert tcsched.compile(model(body, reals(3, 40)), "t4", tmp_path / "half.so", check=True).report["check"]["ok"]


def test_cumsum_and_cumprod_have_no_race(tmp_path):
    def body(x):
        return op.cumsum(x, -1), op.cumsum(x, 1), op.cumsum(x, None, "float32"), op.cumprod(x, 0, exclusive=True)

    x = integers(3, 70, 5)
    found = outputs(tcsched.compile(model(body, (("a", "b", 5), "float16")), "a100", tmp_path / "scans.so"), x=x)
    shifted = np.concatenate([np.ones_like(x[:1]), x[:-1]])
    for one, right in zip(found, (x.cumsum(-1), x.cumsum(1), x.cumsum(), shifted.cumprod(0)), strict=True):
        np.testing.assert_array_equal(one, right)


def _call_with_views(path):
    """For views that start 2, 8 and 16 bytes in: the error, and the number of launches so far."""
    main = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cuda())["main"]
    whole = tvm.runtime.tensor(np.zeros(X.size + 8, "float16"), tvm.cuda())
    results = []
    for offset in (2, 8, 16):
        # As in PyTorch's views, the pointer itself moves. TVM's own have a `byte_offset`, which TVM rejects first.
        view = whole._create_view(X.shape, "float16")
        ctypes.c_void_p.from_address(dltensor_address(view)).value += offset
        try:
            main(view)
            results.append((None, launch_counts().total()))
        except ValueError as error:
            results.append((str(error), launch_counts().total()))
    return results


def test_a_misaligned_view_is_an_error_before_any_launch(tmp_path):
    compiled = tcsched.compile(model(layer, X), "a100", tmp_path / "layer.so")
    *misaligned, (error, launches) = call_on_mock_driver("a100", _call_with_views, str(compiled.path))
    message = "the input 'x' must start on a 16-byte boundary. Pass a copy of the view."
    assert misaligned == [(message, 0)] * 2
    assert error is None
    assert launches > 0


def _launches_for_no_rows(path):
    (found,) = execute(tvm.runtime.load_module(path), tvm.cuda(), [X[:0]])
    return found.shape, launch_counts().total()


def test_an_empty_output_needs_no_launch(tmp_path):
    mod = model(layer, (("rows", 256), "float16"))
    path = str(tmp_path / "rows.so")
    tvm.compile(mod, tvm.target.Target("nvidia/nvidia-a100"), relax_pipeline="tcsched").export_library(path)
    assert call_on_mock_driver("a100", _launches_for_no_rows, path) == ((0, 40), 0)


def test_an_activation_past_the_epilogues_limit_is_a_kernel_of_its_own(tmp_path):
    net, x, weight = Net(), reals(24, 32), reals(32, 40) / 8
    y = net.op("MatMul", net.input("x", x), weight)
    for activation in ("Relu", "Tanh", "Sigmoid", "Tanh"):
        y = net.op(activation, y)
    compiled = tcsched.compile(net.model(y), "a100", tmp_path / "activations.so")
    assert [each["workload"] for each in compiled.report["ops"]] == ["dense:m=24,n=40,k=32,epilogue=relu+tanh+sigmoid"]
    run = run_model(compiled.path, {"x": x}, "emulator")
    assert sorted(name.startswith("tcsched_") for name in run.launches) == [False, True]
    right = np.tanh(1 / (1 + np.exp(-np.tanh(np.maximum(x.astype(float) @ weight, 0)))))
    # Two roundings to float16, of values below 1.
    np.testing.assert_allclose(run.outputs[y], right, rtol=0, atol=2**-11)


PLAIN_TVM = """
import sys
sys.modules["torch"] = None  # a CUDA build would load the real libcudart ahead of the mock driver
import numpy as np
import tvm

heavy = ("tcsched._compiler", "tcsched._runtime")
assert not [name for name in sys.modules if name.startswith(heavy)], "import tvm must stay quick"
tvm.register_global_func("tvm_callback_cuda_compile", lambda *_: 1 / 0, override=True)
mod = tvm.ir.load_json(open(sys.argv[1]).read())
executable = tvm.compile(mod, tvm.target.Target("nvidia/nvidia-a100"), relax_pipeline="tcsched")
assert "tvm.s_tir.tensor_intrin" not in sys.modules
x = tvm.runtime.tensor(np.load(sys.argv[2]), tvm.cuda())
np.save(sys.argv[2], tvm.relax.VirtualMachine(executable, tvm.cuda())["main"](x).numpy())
"""


def test_the_pipeline_is_known_to_tvm_with_nothing_set_and_uses_no_other_compiler(tmp_path):
    def body(x):
        return op.matmul(op.astype(layer(x), "float32"), const(np.eye(40), "float32"))

    (tmp_path / "mod.json").write_text(tvm.ir.save_json(model(body, X)))
    np.save(tmp_path / "x.npy", X)
    run_on_mock_driver([sys.executable, "-c", PLAIN_TVM, "mod.json", "x.npy"], "a100", cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), LAYER_OUTPUT)


def _exported_by_plain_tvm(path):
    def body(x):
        return relax.Tuple([layer(x), op.exp(x)])

    target = tvm.target.Target({"kind": "cuda", "arch": "sm_86"})
    tvm.compile(model(body, X), target, relax_pipeline=tcsched.pipeline()).export_library(str(path))
    return path.read_bytes()


def _fatbins(library):
    """Each has a magic number, a header of 16 bytes, and the size of the rest in that header."""
    parts = library.split(bytes.fromhex("50ed55ba01001000"))[1:]
    return [part[: 8 + int.from_bytes(part[:8], "little")] for part in parts]


def test_plain_tvm_exports_the_same_machine_code_with_a_driver_and_without(tmp_path):
    without = _exported_by_plain_tvm(tmp_path / "plain.so")
    with_driver = call_on_mock_driver("a10", _exported_by_plain_tvm, tmp_path / "driver.so")
    assert b"__global__" not in without
    assert len(_fatbins(without)) == 2
    assert _fatbins(without) == _fatbins(with_driver)
    with tcsched.load(tmp_path / "plain.so", "emulator") as loaded:
        np.testing.assert_array_equal(loaded({"x": X})["output_0"], LAYER_OUTPUT)


@pytest.mark.parametrize("target", ["llvm", "vulkan", {"kind": "cuda", "arch": "sm_70"}])
def test_a_target_without_our_tensor_cores_is_refused(target):
    with pytest.raises(tcsched.IllegalWorkload, match=r"no NVIDIA tensor cores|too old"):
        tvm.compile(model(layer, X), tvm.target.Target(target), relax_pipeline="tcsched")


def test_a_name_from_the_model_never_reaches_code(tmp_path):
    names = ['x"; #include <evil> //', "float"]
    mod = model(lambda x, y: op.exp(x) + y, (("a b;*/", 4), "float32"), (("a b;*/", 4), "float32"), names=names)
    executable = tvm.compile(mod, tvm.target.Target("nvidia/nvidia-a100"), relax_pipeline="tcsched")
    (module,) = executable.mod._collect_from_import_tree(lambda each: each.kind == "cuda")
    source = module.inspect_source()
    assert "<evil>" not in source
    assert "a b" not in source
    executable.export_library(str(tmp_path / "named.so"))
    run = run_model(tmp_path / "named.so", dict.fromkeys(names, np.zeros((3, 4), "float32")), "emulator")
    np.testing.assert_array_equal(run.outputs["output_0"], np.ones((3, 4)))


@pytest.mark.parametrize("suffix", [".tar", ".so"])
def test_a_library_can_be_built_for_an_aarch64_host(tmp_path, suffix):
    path = tmp_path / f"orin{suffix}"
    if suffix == ".so" and not shutil.which("aarch64-linux-gnu-gcc"):
        with pytest.raises(tcsched.TcschedError, match=r"needs aarch64-linux-gnu-gcc.*\.tar"):
            tcsched.compile(model(layer, X), "orin", path, host="aarch64")
        return
    content = tcsched.compile(model(layer, X), "orin", path, host="aarch64").path.read_bytes()
    machines = {part[14:16] for part in content.split(b"\x7fELF")[1:]}
    assert machines == {(183).to_bytes(2, "little"), (190).to_bytes(2, "little")}  # aarch64, and the cubin


def _compile_check_and_run(mod_json, path):
    compiled = tcsched.compile(tvm.ir.load_json(mod_json), "local", path, check=True)
    return compiled.report, compiled({"x": X})["output"]


def test_with_a_driver_the_gpu_is_used_and_the_library_holds_code_too(tmp_path):
    path = tmp_path / "local.so"
    report, found = call_on_mock_driver("l4", _compile_check_and_run, tvm.ir.save_json(model(layer, X)), path)
    assert (report["arch"], report["check"]["device"], report["check"]["ok"]) == ("sm_89", "gpu", True)
    np.testing.assert_array_equal(found, LAYER_OUTPUT)
    assert b"__global__" not in path.read_bytes()
    with pytest.raises(tcsched.TcschedError, match=r"compiled for sm_89.*is sm_75"):
        call_on_mock_driver("t4", run_model, path, {"x": X})
