"""CUTLASS's own GEMMs: Hopper's with clusters, and Ampere's with split-K behind a semaphore."""

import ctypes
import importlib.metadata
import re
from string import Template

import numpy as np

from benchmarks.peers.cutlass_compile import CutlassOp, listed
from benchmarks.peers.cutlass_gemm import gemm_op
from tcsched._base import cache
from tcsched._cuda.nvrtc import compiler_key
from tcsched._cuda.wheels import include_folders, load_library
from tcsched.emulator._run import run
from tcsched.emulator._tensor_map import encode_tensor_map
from tests.emulator.support import small_integers
from tests.emulator.witnesses.witness import Witness

# CUTLASS builds a kernel's Params on the host. With no host compiler, a second kernel builds them in the emulator.
CLUSTER_GEMM = Template("""
#include <cuda/std/type_traits>
namespace std { using cuda::std::is_pointer_v, cuda::std::void_t; }  // which NVRTC lacks
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
using namespace cutlass;
using BlockTile = cute::Shape<cute::_64, cute::_64, cute::_64>;
using Cluster = cute::Shape<cute::Int<$rows>, cute::Int<$columns>, cute::_1>;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, half_t, layout::RowMajor, 8, half_t, layout::ColumnMajor, 8, float,
    BlockTile, Cluster, gemm::collective::StageCount<3>, gemm::KernelTmaWarpSpecialized>::CollectiveOp;
using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, BlockTile, Cluster, epilogue::collective::EpilogueTileAuto, float, float,
    float, layout::RowMajor, 4, float, layout::RowMajor, 4, epilogue::NoSmemWarpSpecialized>::CollectiveOp;
using Op = gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
__device__ unsigned shared_bytes = sizeof(Op::SharedStorage), params_bytes = sizeof(Op::Params);

extern "C" __global__ void build_params(
    Op::Params* params, const cute::TmaDescriptor* maps, float* c, int m, int n, int k) {
  *params = {};
  params->problem_shape = {m, n, k, 1};
  *const_cast<cute::TmaDescriptor*>(params->mainloop.tma_load_a.get_tma_descriptor()) = maps[0];
  *const_cast<cute::TmaDescriptor*>(params->mainloop.tma_load_b.get_tma_descriptor()) = maps[1];
  params->epilogue.ptr_D = c;
  cute::get<0>(params->epilogue.dD) = n;
}

extern "C" __global__ void __launch_bounds__(Op::MaxThreadsPerBlock)
multiply(const __grid_constant__ Op::Params params) {
  extern __shared__ __align__(1024) char storage[];
  Op()(params, storage);
}
""")
_CUDA = 12  # CUTLASS 4.2's Hopper kernels do not compile with CUDA 13's headers
_HEADERS = {"nvidia-cutlass": "cutlass/cutlass.h", "nvidia-cuda-cccl-cu12": "cuda/std/cstdint"}


def _folder_of(package, header):
    (file,) = (file for file in importlib.metadata.files(package) if file.match(header))
    return str(file.locate()).removesuffix(header)


def _compile_for_hopper(source):
    key = cache.digest(source, compiler_key(_CUDA), importlib.metadata.version("nvidia-cutlass"))
    if stored := cache.load("peers", key):
        return stored["ptx"]
    folders = [*include_folders(_CUDA), *(_folder_of(*header) for header in _HEADERS.items())]
    options = ["-arch=compute_90a", "-std=c++17", "-default-device", "--no-cache", "-DNDEBUG"]
    options += ["-DCUTLASS_ENABLE_GDC_FOR_SM90", *(f"-I{folder}" for folder in folders)]
    nvrtc, program = load_library(_CUDA, "nvrtc"), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"gemm.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    part, size = "ProgramLog" if failed else "PTX", ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{part}")(program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, text.value.decode()
    cache.store("peers", key, {"ptx": text.value.decode()})
    return text.value.decode()


def cluster_gemm(rows, columns):
    """Each block loads a share of the tiles that its row and its column of the cluster have in common."""
    ptx = _compile_for_hopper(CLUSTER_GEMM.substitute(rows=rows, columns=columns))
    sizes = {name: int(value) for name, value in re.findall(r"(\w+)_bytes = (\d+)", ptx)}
    m, n, k = 128 * rows - 24, 128 * columns - 8, 400
    a, b = small_integers((m, k), "float16"), small_integers((n, k), "float16")

    def tensor_map(array, sharers):
        shape, strides = (k, len(array), 1), (array.strides[0], 0)
        return encode_tensor_map(
            "float16", array.ctypes.data, shape, strides, (64, 64 // sharers, 1), swizzle_bytes=128
        )

    def arguments(arrays):
        maps = np.frombuffer(tensor_map(arrays[0], columns) + tensor_map(arrays[1], rows), np.uint8)
        params = np.zeros(sizes["params"], np.uint8)
        run(ptx, name="build_params", grid=1, block=1, args=[params, maps, arrays[2].ctypes.data, m, n, k])
        return [params.tobytes()]

    arrays, options = [a, b, np.zeros((m, n), "float32")], {"name": "multiply", "cluster": (rows, columns)}
    return Witness(
        ptx, (2 * rows, 2 * columns), 256, sizes["shared"], arrays, a.astype(float) @ b.T, arguments, options
    )


def serial_split_k():
    m, n, k, splits = 136, 72, 400, 3
    plain = gemm_op()
    op = CutlassOp(plain.header, plain.definition.replace("kStages, false", "kStages, true"))
    grid = (*op.grid(m, n)[:2], splits)
    # The semaphores are the last row of c, and the kernel leaves them at zero.
    params = f"""const Op::Params params(
      gemm::GemmCoord({listed(m, n, k)}), gemm::GemmCoord({listed(*grid)}),
      {{a, {k}}}, {{b, {k}}}, {{c, {n}}}, {{c, {n}}}, {{1, 0}}, reinterpret_cast<int*>(c + {m * n}));"""
    kernel = op.with_fixed_shape(params, grid)
    a, b = small_integers((m, k), "float16"), small_integers((n, k), "float16")
    expected = np.pad(a.astype(float) @ b.T, [(0, 1), (0, 0)])
    arrays = [a, b, np.zeros(expected.shape, "float32")]
    return Witness(kernel.ptx, grid, kernel.threads, kernel.shared_bytes, arrays, expected)
