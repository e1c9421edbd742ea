"""What tcsched assumes of TVM's code generators and runtime. A failure here names what a new TVM has changed."""

import ctypes
import platform

import numpy as np
import pytest
import tvm
from tvm import tirx

from tcsched._compiler.codegen.host import launch_parameters
from tcsched._cuda.fatbin import fatbin
from tcsched._cuda.nvrtc import compile_cuda
from tcsched._kernels.toolchain.codegen import cuda_source
from tcsched._runtime.program import Launch
from tcsched._tvm import callbacks, codegen, library, runtime
from tcsched._tvm.machine_code import put_machine_code
from tcsched._tvm.preamble import LIGHT_PREAMBLE, with_light_preamble
from tcsched._tvm.statements import addresses_of, require, sm_count
from tcsched._tvm.tensors import allocator_like, dltensor_address
from tcsched._tvm.weights import Weights
from tcsched.emulator._driver import MockProcess, call_on_mock_driver, mock_driver_environment

CUDA = {"kind": "cuda", "arch": "sm_80"}
TARGET = tvm.target.Target(CUDA, host="llvm")
POINTER = tvm.ir.PointerType(tvm.ir.PrimType("uint8"))
SOURCE = """extern "C" __global__ void sizes(unsigned* out) {
  unsigned bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z) return;
  out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
  out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z, out[6] = bytes;
}"""
SIZES = [2, 3, 4, 32, 5, 6, 50 * 1024]


def _image(source):
    binary = compile_cuda(source, CUDA["arch"])
    return fatbin(binary.ptx, binary.cubin, CUDA["arch"])


SIGNATURES = {"sizes": ([POINTER], list(launch_parameters(Launch("sizes", SIZES[:3], SIZES[3:6], SIZES[6], ()))))}


def _launcher():
    """A host function that launches `sizes`, with the CUDA module imported."""
    out = tirx.decl_buffer((len(SIZES),), "int32", "out", layout=None)
    launch = tirx.PrimFunc([out], tirx.Evaluate(tirx.call_packed("sizes", out.data, *SIZES)))
    host = codegen.build_host({"launch": launch.with_attr("global_symbol", "launch")}, TARGET)
    with codegen.stopping_at_source():
        host.import_module(codegen.cuda_module(SOURCE, SIGNATURES, TARGET))
    return host


def _launch(path):
    out = tvm.runtime.tensor(np.zeros(len(SIZES), "int32"), tvm.cuda())
    with callbacks.compiling_with(lambda _: b"the library must hold code already"):
        tvm.runtime.load_module(path)["launch"](out)
    return out.numpy().tolist()


def test_target_build_cuda_takes_its_source_from_the_postproc_callback():
    assert _launcher().imports[0].inspect_source() == SOURCE


def test_module_pack_imports_format_is_a_tree_then_each_modules_kind_and_bytes():
    host = _launcher()
    theirs = tvm.get_global_func("runtime.ModulePackImportsToTensor")(host).numpy().tobytes()
    assert b"".join(library.serialised(host, Weights())) == theirs


def test_library_bin_loads_and_kernel_launch_params_are_grid_block_shared_bytes(tmp_path):
    path = tmp_path / "sizes.so"
    put_machine_code(host := _launcher(), _image)
    assert host.imports[0].inspect_source() == SOURCE
    objects = library.write_objects(host, Weights(), tmp_path, platform.machine())
    tvm.support.cc.create_shared(str(path), list(map(str, objects)))
    assert SOURCE.encode() not in path.read_bytes()
    assert call_on_mock_driver("a100", _launch, str(path)) == SIZES


def _compilers_asked():
    asked = []

    def build(source):
        codegen.cuda_module(source, SIGNATURES, TARGET)

    with callbacks.compiling_with(lambda source: asked.append(f"first: {source}") or b"image"):
        with codegen.stopping_at_source():
            build("not compiled")
        codegen.add_compiler(lambda source: asked.append(f"added: {source}") or (b"image" if source == "a" else None))
        build("a")
        build("b")
    return asked


def test_with_a_driver_the_cuda_compile_callback_runs_unless_force_fallback_is_set():
    assert call_on_mock_driver("a100", _compilers_asked) == ["added: a", "added: b", "first: b"]


def test_the_cuda_preamble_is_the_one_that_we_replace():
    half = tirx.Var("half", "float16")
    attrs = codegen.kernel_attributes("empty", [])
    source = cuda_source([tirx.PrimFunc([half], tirx.Evaluate(0)).with_attr(attrs)], CUDA["arch"])
    assert "<cuda/std/" in source
    assert LIGHT_PREAMBLE in with_light_preamble(source)
    assert "<cuda/std/" not in with_light_preamble(source)


def test_assert_stmt_takes_its_condition_first():
    n = tirx.Var("n", "int64")
    check = tirx.PrimFunc([n], require(n > 0, "n must be positive")).with_attr("global_symbol", "check")
    built = codegen.build_host({"check": check}, TARGET)
    built["check"](1)
    with pytest.raises(ValueError, match="n must be positive"):
        built["check"](0)


def test_any_union_value_field_turns_a_pointer_into_its_address():
    out = tirx.decl_buffer((1,), "int64", "out")
    setup, (address,) = addresses_of([out])
    function = tirx.PrimFunc([out], tirx.SeqStmt([*setup, tirx.BufferStore(out, address, [0])]))
    tensor = tvm.runtime.tensor(np.zeros(1, "int64"))
    tirx.build(function.with_attr("global_symbol", "main"), "llvm")["main"](tensor)
    assert tensor.numpy()[0] == tensor.data_ptr()


def _sms_of_second_gpu(path):
    noted = []
    tvm.register_global_func("tests.note_sms", lambda sms: noted.append(sms) or 0)
    tvm.runtime.load_module(path)["sms"](tvm.runtime.empty((1,), "int32", tvm.cuda(1)))
    return noted


def test_dltensor_device_id_field_and_device_attribute_give_the_sms_of_a_tensors_gpu(tmp_path):
    out = tirx.decl_buffer((1,), "int32", "out", layout=None)
    asking, sms = sm_count(out)
    function = tirx.PrimFunc([out], tirx.SeqStmt([asking, tirx.Evaluate(tirx.call_packed("tests.note_sms", sms))]))
    codegen.build_host({"sms": function.with_attr("global_symbol", "sms")}, TARGET).export_library(tmp_path / "sms.so")
    process = MockProcess(environment=mock_driver_environment("a100", second_gpu="a30"))
    try:
        assert process.call(_sms_of_second_gpu, str(tmp_path / "sms.so")) == [56]
    finally:
        process.stop()


def test_tensor_alloc_with_scope_allocates_and_the_dltensor_follows_the_object_header():
    tensor = allocator_like((3, 5), "float16")(tvm.runtime.tensor(np.zeros(1)))
    assert (tensor.numpy().shape, tensor.numpy().dtype) == ((3, 5), np.float16)
    assert ctypes.c_void_p.from_address(dltensor_address(tensor)).value == tensor.data_ptr()


def test_the_cuda_runtime_is_a_library_of_its_own():
    assert (runtime.library_folder() / runtime.CUDA_RUNTIME).is_file()
