"""Large weights take their own ways through the importers, the passes and the writing of the library."""

import platform
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from tvm import relax

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph import blocks
from tcsched._compiler.graph.exprs import LARGE_ELEMENTS, array_in, as_constant
from tcsched._compiler.passes import prepare
from tcsched._compiler.transform import constants
from tcsched._tools.cli.main import main
from tcsched._tvm import elf, library
from tcsched._tvm.weights import Weights
from tests.compiler.frontend.support import Net, gemm_dtypes, normal, on_cpu, run_onnxruntime
from tests.compiler.passes.models import const, model, op, reals

SIDE = 512
assert SIDE * SIDE == LARGE_ELEMENTS


@pytest.fixture(autouse=True)
def in_many_rounds_blocks_and_sections(monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    if "2_gb" not in request.node.name:
        monkeypatch.setattr(constants, "_ROUND_BYTES", 0)
        monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 50_000)
        monkeypatch.setattr(elf, "_SECTION_BYTES", 100_003)


def matrix(seed, dtype="float16"):
    return normal(SIDE, SIDE, seed=seed, dtype=dtype, scale=SIDE**-0.5)


def save_external(proto):
    onnx.save(proto, "net.onnx", save_as_external_data=True, location="net.bin")
    return Path("net.onnx")


def checked(source, **options):
    report = tcsched.compile(source, "a100", check=True, **options).report
    assert report["tensor_core_share"] == 1
    if len(report["outputs"][0]["shape"]) < 4:  # only an image is transposed as the model runs
        assert not [launch for launch in report["fallback"] if "permute_dims" in launch["operators"]]
    return report


@settings(max_examples=50)
@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=5), st.integers(1, 30))
def test_blocks_give_what_whole_arrays_give(shapes, block):
    arrays = [np.asarray(reals(*shape, dtype="float64")) for shape in shapes.input_shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_BLOCK_ELEMENTS", block)
        found = blocks.elementwise(np.subtract, arrays, "float32")
    np.testing.assert_array_equal(found, np.subtract(*arrays).astype("float32"), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bool", "int64", ml_dtypes.bfloat16])
def test_a_large_constant_shares_its_arrays_memory(dtype):
    array = np.frombuffer(matrix(0).astype(dtype).tobytes(), dtype).reshape(SIDE, SIDE)
    assert np.shares_memory(array_in(as_constant(array)), array)
    np.testing.assert_array_equal(as_constant(array.T).value.numpy(), array.T, strict=True)


def test_only_equal_arrays_become_one():
    other = matrix(0)
    other[0, 1] += 1
    first, equal, unequal = map(as_constant, (matrix(0), matrix(0), other))
    assert np.shares_memory(array_in(first), array_in(equal))
    np.testing.assert_array_equal(array_in(unequal), other)


def test_tvm_reads_each_weight_where_its_stand_in_was(tmp_path):
    arrays = [
        matrix(0),
        matrix(0).copy(),
        matrix(1).astype(ml_dtypes.bfloat16),
        matrix(2) > 0,
        np.arange(300),
        reals(3),
    ]
    mod = relax.get_pipeline("default_build")(model(lambda x: relax.Tuple([x, *map(as_constant, arrays)]), reals(1)))
    mod["nothing"] = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
    (weights := Weights()).take_from(mod)
    root = relax.build(mod, "llvm", relax_pipeline=None).mod
    objects = library.write_objects(root, weights, tmp_path, platform.machine())
    tvm.support.cc.create_shared(path := str(tmp_path / "weights.so"), list(map(str, objects)))
    _, *found = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"](tvm.runtime.tensor(reals(1)))
    for tensor, array in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    assert Path(path).read_bytes().count(arrays[0].tobytes()) == 1


def test_merged_transposed_scaled_and_tied_weights_from_external_data():
    net = Net()
    table = net.weight(matrix(0))
    x = net.op("Gather", table, net.input("x", np.arange(16)))
    scaled = net.op(
        "Mul", net.op("Cast", matrix(3, "float32"), to=onnx.TensorProto.FLOAT16), normal(SIDE, dtype="float16")
    )
    parts = net.op("MatMul", x, matrix(1)), net.op("Gemm", x, matrix(2), transB=1), net.op("MatMul", x, scaled)
    y = net.op("MatMul", net.op("Sum", *parts), net.op("Transpose", table))
    report = checked(save_external(net.model(y)))
    assert len(report["ops"]) == 2
    assert 8 * LARGE_ELEMENTS <= report["memory"]["weights"] < 8.1 * LARGE_ELEMENTS


@pytest.mark.parametrize(("dtype", "zero_point", "high"), [("uint8", 119, 256), ("uint8", 20, 100), ("int8", -3, 128)])
def test_integer_weights_with_a_zero_point(dtype, zero_point, high):
    net, generator = Net(), np.random.default_rng(0)
    x = net.input("x", generator.integers(0, 256, (4, SIDE), "uint8"))
    weight = generator.integers(np.iinfo(dtype).min, high, (SIDE, SIDE), dtype)
    mod = prepare(load_model(net.model(net.op("MatMulInteger", x, weight, np.uint8(7), np.array(zero_point, dtype)))))
    wanted = (net.feeds[x].astype(int) - 7) @ (weight.astype(int) - zero_point)
    np.testing.assert_array_equal(on_cpu(mod)(net.feeds[x])[0], wanted)
    assert gemm_dtypes(mod) == [("int8", "int8", "int32")]


@pytest.mark.parametrize("zeros", [False, True])
def test_packed_weights_of_many_rows(zeros):
    net, generator, rows = Net(), np.random.default_rng(0), SIDE + 40
    operands = [generator.integers(0, 256, (rows, SIDE // 32, 16), "uint8"), normal(rows * SIDE // 32, scale=0.01)]
    operands += [generator.integers(0, 256, rows * SIDE // 64, "uint8")] * zeros
    y = net.op(
        "MatMulNBits",
        net.input("x", normal(2, SIDE)),
        *operands,
        domain="com.microsoft",
        K=SIDE,
        N=rows,
        bits=4,
        block_size=32,
    )
    (found,), (wanted,) = on_cpu(load_model(net.model(y)))(net.feeds["x"]), run_onnxruntime(net.model(y), net.feeds)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_old_opsets_and_local_functions_keep_their_weights():
    net = Net(opset=6)
    proto = net.model(net.op("MatMul", net.input("x", normal(2, SIDE)), weight := matrix(0, "float32")))
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(proto.graph.output[0].name, 1, [2, SIDE]))
    np.testing.assert_allclose(on_cpu(load_model(proto))(net.feeds["x"])[0], net.feeds["x"] @ weight, atol=1e-5)

    proto.opset_import[0].version, proto.graph.node[0].domain, proto.graph.node[0].op_type = 18, "own", "Dense"
    body = [onnx.helper.make_node("MatMul", ["a", "b"], ["c"])]
    proto.functions.append(onnx.helper.make_function("own", "Dense", ["a", "b"], ["c"], body, proto.opset_import[:1]))
    proto.opset_import.append(onnx.helper.make_opsetid("own", 1))
    before = proto.SerializeToString()
    np.testing.assert_allclose(
        on_cpu(load_model(proto))(net.feeds["x"])[0], run_onnxruntime(proto, net.feeds)[0], atol=1e-5
    )
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("length", "100", "needs 524,288 bytes, and 'net.bin' gives it 100"),
        ("offset", "8", "gives it 524,280"),
        ("offset", str(2**40), "gives it 0"),
        ("offset", "-1", "external data"),
        ("location", "gone.bin", "gone.bin"),
        ("location", "../net.bin", "outside"),
    ],
)
def test_external_data_that_does_not_fit_is_refused(key, value, words, tmp_path):
    net = Net()
    proto = onnx.load(
        save_external(net.model(net.op("MatMul", net.input("x", reals(2, SIDE)), matrix(0)))), load_external_data=False
    )
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == key).value = value
    (tmp_path / "inner").mkdir()
    shutil.copy("net.bin", "inner")
    Path("inner/net.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(Refused, match=words):
        load_model("inner/net.onnx")


def test_the_callers_module_is_left_as_it_was():
    def body(x):
        return op.matmul(x, op.negative(op.add(const(matrix(0)), const(matrix(1)))))

    mod = model(body, reals(16, SIDE))
    prepare(mod)
    checked(mod)
    with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}):
        tcsched.pipeline()(mod)
    tvm.ir.assert_structural_equal(mod, model(body, reals(16, SIDE)))


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_a_transposed_weight_that_overflows_is_named(dtype):
    net, weight = Net(), matrix(0, dtype)
    weight[-1, 3] = 2**17
    y = net.op("Gemm", net.input("x", normal(2, SIDE, dtype=dtype)), net.weight(weight, "fc"), transB=1)
    with pytest.raises(Refused, match=r"overflow the weight 'fc'.* 131072"):
        load_model(net.model(y), cast="float16")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cast"), [("shared", None), ("convs", "float16"), ("qdq", None), ("uint8", None)])
def test_the_benchmarks_onnx_models(name, cast):
    from benchmarks.large_models import OnnxModel

    checked(OnnxModel(name, 10**6).proto(), cast=cast)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("layers", "bfloat16"), ("tied", "float16"), ("convs", "float32")])
def test_the_benchmarks_torch_models(name, dtype):
    torch = pytest.importorskip("torch")
    from benchmarks.large_models import torch_model

    module, x = torch_model(name, 10**6, dtype)
    module.register_forward_pre_hook(lambda _, args: args[0].to(x.dtype))  # NumPy inputs cannot be bfloat16
    before = {key: value.clone() for key, value in module.state_dict().items()}
    checked(torch.export.export(module, (x.float() if dtype == "bfloat16" else x,)), cast="float16")
    assert all(torch.equal(value, module.state_dict()[key]) for key, value in before.items())


@pytest.mark.full
def test_a_weight_over_2_gb_is_compiled_loaded_and_run(tmp_path):
    """One table of more than 2³¹ elements. Its file is sparse, and holds only the rows that are read."""
    rows, width = 2**21 + 2**16, 1024
    wanted_rows = np.array([0, 2**20 - 1, 2**20, 2**21 - 1, 2**21, rows - 1])
    values = np.random.default_rng(0).integers(-128, 128, (len(wanted_rows), width), np.int8)
    with Path("table.bin").open("wb") as file:
        for row, content in zip(wanted_rows, values, strict=True):
            file.seek(row * width)
            file.write(content)
    net, weight = Net(), np.random.default_rng(1).integers(-128, 128, (width, 64), np.int8)
    table = onnx.TensorProto(
        name="table", data_type=onnx.TensorProto.INT8, dims=[rows, width], data_location="EXTERNAL"
    )
    table.external_data.add(key="location", value="table.bin")
    net.weights.append(table)
    onnx.save(
        net.model(y := net.op("MatMulInteger", net.op("Gather", "table", net.input("x", wanted_rows)), weight)),
        "net.onnx",
    )
    np.savez("in.npz", **net.feeds)
    wanted, path = values.astype(int) @ weight, tmp_path / "model.so"
    try:
        assert main(["compile", "net.onnx", "--gpu", "a100"]) == 0
        assert path.stat().st_size > 2**31
        with tcsched.load(path, "emulator") as loaded:
            np.testing.assert_array_equal(loaded(net.feeds)[y], wanted)
        with path.open("r+b") as file:
            file.seek(2**31 + 2**20)
            file.write(b"\1")
        with pytest.raises(Refused, match="checksum"):
            tcsched.load(path, "emulator")
    finally:
        path.unlink(missing_ok=True)


@pytest.mark.skipif(not shutil.which("readelf"), reason="it needs binutils")
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_weights_lie_after_the_code_and_its_variables(machine):
    """Between them, 2 GB would put one out of the other's reach."""
    if not (compiler := shutil.which(f"{machine}-linux-gnu-gcc")):
        pytest.skip(f"it needs {machine}-linux-gnu-gcc")
    elf.write_data_object(Path("data.o"), machine, "blob", [bytes(150_000), b"end"])
    subprocess.run([compiler, "-shared", "-o", "data.so", "data.o"], check=True)
    listing = subprocess.run(["readelf", "-slW", "data.so"], check=True, capture_output=True, text=True).stdout
    lines = [line.split() for line in listing.splitlines() if line.strip()]
    address = next(int(words[1], 16) for words in lines if words[-1] == "blob")
    offset, start, _, size = (int(word, 16) for word in [words for words in lines if words[0] == "LOAD"][-1][1:5])
    assert 0 <= start + size - (address + 150_003) < 8
    assert Path("data.so").read_bytes()[offset + address - start + 150_000 :][:3] == b"end"
    assert next(words for words in lines if words[0] == "GNU_STACK")[6] == "RW"


def test_a_model_proto_too_large_for_protobuf_is_not_checked(tmp_path, monkeypatch):
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        add (float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) }
    """)
    monkeypatch.setattr("tcsched._compiler.check.references._MOST_PROTOBUF_BYTES", 15)
    with pytest.raises(tcsched.TcschedError, match="save_as_external_data"):
        tcsched.compile(source, "a100", tmp_path / "add.so", check=True)
    assert not list(tmp_path.iterdir())
