"""Compiling one of CUTLASS's multistage sm_80 kernels with NVRTC.

CUTLASS builds a kernel's Params on the host. With no host compiler, the kernel that we launch builds them itself, from
constant sizes, which may spare it instructions. The kernel as CUTLASS ships it is compiled too, but only to be read.
"""

import base64
import importlib.metadata
import re
from dataclasses import dataclass
from string import Template

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from benchmarks.peers.kernel import PeerKernel
from tcsched._base import cache
from tcsched._cuda.nvrtc import compiler_version

_COMMON_TYPES = Template("""
// Under NVRTC, CuTe declares std::tuple_size in a way that CUDA 13's headers reject. These kernels do not need it.
#include <cute/config.hpp>
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD
#include <$header>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>
using namespace cutlass;
using Operand = $operand;
using Sum = $sum;
using Result = $result;
using Product = arch::$product;
using Tile = gemm::GemmShape<$tile>;
using WarpTile = gemm::GemmShape<$warp_tile, Tile::kK>;
using Instruction = gemm::GemmShape<16, 8, 32 / sizeof(Operand)>;
using Ending = epilogue::thread::LinearCombination<Result, 16 / sizeof(Result), Sum, Sum>;
using Order = gemm::threadblock::GemmIdentityThreadblockSwizzle<>;
constexpr int kStages = $stages;
""")
_FIXED_ENTRY = Template("""
__device__ unsigned shared_bytes = sizeof(Op::SharedStorage);

extern "C" __global__ void __launch_bounds__(Op::kThreadCount) cutlass_kernel(Operand* a, Operand* b, Result* c) {
  extern __shared__ __align__(16) char storage[];
  $params
  Op()(params, *reinterpret_cast<Op::SharedStorage*>(storage));
}
""")
_SHIPPED_ENTRY = """
#include <cutlass/device_kernel.h>
template __global__ void cutlass::Kernel<Op>(Op::Params);
"""
_TYPES = {"float16": ("half_t", "float", "OpMultiplyAdd"), "int8": ("int8_t", "int32_t", "OpMultiplyAddSaturate")}
_HEADERS = {
    "nvidia-cutlass": "cutlass/cutlass.h",
    "nvidia-cuda-runtime": "cuda_fp16.h",
    "nvidia-cuda-cccl": "cuda/std/cstdint",
}


def listed(*values: int) -> str:
    return ", ".join(map(str, values))


@dataclass(frozen=True)
class CutlassOp:
    header: str
    definition: str  # C++ that defines `Op` from the common types
    dtype: str = "float16"
    tile: tuple[int, int, int] = (128, 128, 32)
    warp_tile: tuple[int, int] = (64, 64)
    stages: int = 3
    half_output: bool = False
    arch: str = "sm_80"

    def grid(self, rows: int, columns: int) -> tuple[int, int, int]:
        return -(-rows // self.tile[0]), -(-columns // self.tile[1]), 1

    def with_fixed_shape(self, params: str, grid: tuple[int, int, int]) -> PeerKernel:
        """`params` is C++ that defines `params` from the pointers a, b and c."""
        ptx, cubin = self._compile(_FIXED_ENTRY.substitute(params=params))
        (shared_bytes,) = re.findall(r"shared_bytes = (\d+)", ptx)
        threads = 32 * (self.tile[0] // self.warp_tile[0]) * (self.tile[1] // self.warp_tile[1])
        return PeerKernel("cutlass_kernel", ptx, cubin, grid, threads, int(shared_bytes), lambda *arrays: [*arrays])

    def shipped_cubin(self) -> bytes:
        return self._compile(_SHIPPED_ENTRY)[1]

    def _compile(self, entry: str) -> tuple[str, bytes]:
        operand, total, product = _TYPES[self.dtype]
        types = _COMMON_TYPES.substitute(
            header=self.header,
            operand=operand,
            sum=total,
            result=operand if self.half_output else total,
            product=product,
            tile=listed(*self.tile),
            warp_tile=listed(*self.warp_tile),
            stages=self.stages,
        )
        source = types + self.definition + entry
        key = cache.digest(source, self.arch, compiler_version(), importlib.metadata.version("nvidia-cutlass"))
        if stored := cache.load("peers", key):
            return stored["ptx"], base64.b64decode(stored["cubin"])
        ptx, cubin = _run_nvrtc(source, self.arch)
        cache.store("peers", key, {"ptx": ptx, "cubin": base64.b64encode(cubin).decode()})
        return ptx, cubin


def _run_nvrtc(source: str, arch: str) -> tuple[str, bytes]:
    folders = [
        str(file.locate()).removesuffix(header)
        for package, header in _HEADERS.items()
        for file in importlib.metadata.files(package) or ()
        if file.match(header)
    ]
    options = ProgramOptions(
        arch=arch,
        std="c++17",
        include_path=folders,
        define_macro="NDEBUG",
        device_as_default_execution_space=True,
        no_cache=True,
    )
    program = Program(source, "c++", options)
    cubin = program.compile("cubin").code
    # The NVRTC program holds the PTX too, which spares a second compilation.
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program.handle)[1]
    nvrtc.nvrtcGetPTX(program.handle, ptx)
    return ptx.decode().rstrip("\0"), cubin
