"""A kernel that copies several tensors in one launch, for the state of a model or a loop."""

import functools
from collections.abc import Sequence

import tvm
from tvm import relax

from tcsched._base.cache import digest
from tcsched._base.sizes import Size, ceil_div, maximum, minimum, symbol
from tcsched._compiler.codegen.entry import FLAGS as FLAGS_FUNCTION
from tcsched._compiler.codegen.host import HostFunction
from tcsched._compiler.codegen.manifest import bytes_of, fallback_entry
from tcsched._compiler.compilation import Compilation, EmittedCall
from tcsched._compiler.fallback.kernels import Fusion
from tcsched._compiler.fallback.report import FallbackLaunch
from tcsched._compiler.graph.exprs import dtype_of, shape_of
from tcsched._compiler.graph.loops import ZERO_IF_FAILED
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._kernels.toolchain.dependent_launch import WAIT, with_programmatic_launches
from tcsched._runtime.program import FLAGS, Argument, Launch, Pointer, Program, Scalar
from tcsched._tvm.aliases import Expr

MOST_COPIES = 64  # of one launch, whose parameters then take 1.5 KB
_SCHEDULE = "copy"
_THREADS, _VECTOR_BYTES = 256, 16
_MOST_BLOCKS = 512  # Each reads the flags, which are in the host's memory.

_SOURCE = """extern "C" __global__ void __launch_bounds__({threads}) {name}({parameters}) {{
  {wait}();{leave}
  long long first = (long long)blockIdx.x * {threads} + threadIdx.x, step = (long long)gridDim.x * {threads};{copies}
}}
"""
_LEAVE_IF_FAILED = """
  int has_failed = 0;
  for (int at = threadIdx.x; at < {count}; at += {threads}) has_failed |= flags[at];
  if (__syncthreads_or(has_failed)) {{{zeros}
    return;
  }}"""
_ZEROS = """
    if (threadIdx.x < size0) out0[threadIdx.x] = 0;"""
_COPY = """
  #pragma unroll 1
  for (long long at = first; at < size{0} / 16; at += step) ((uint4*)out{0})[at] = ((const uint4*)in{0})[at];
  if (first < size{0} % 16) out{0}[size{0} - 1 - first] = in{0}[size{0} - 1 - first];"""


def call_copies(
    mod: tvm.IRModule, compilation: Compilation, tensors: Sequence[Expr], unless_failed: bool, else_zero: bool = False
) -> Expr:
    """A call whose results are copies of `tensors`. With `unless_failed`, it stores nothing if any flag is set.

    With `else_zero` too, the tensors are one number, and it then stores 0.
    """
    flags = len(compilation.errors) if unless_failed else 0
    program = with_programmatic_launches(_program(len(tensors), flags, else_zero), compilation.gpu)
    kernel, sizes, ranges = program.launches[0].name, bytes_of(tensors), AxisRanges.of(mod)
    compilation.fusions.setdefault(kernel, Fusion(kernel, _SCHEDULE, program, {}, {}, {}, []))
    name = f"launch_{kernel}_{digest([(str(shape_of(each)), dtype_of(each)) for each in tensors])[:6]}"
    inputs, outputs = ({f"{side}{at}": each for at, each in enumerate(tensors)} for side in ("in", "out"))
    host = HostFunction(compilation.gpu, inputs, {f"size{at}": "a size" for at in range(len(tensors))}, outputs)
    compilation.host_functions[name] = host.launching(name, [program])
    args = [*tensors, *map(relax.prim_value, sizes)]
    if flags:
        args = [relax.ExternFunc(FLAGS_FUNCTION), *args, relax.prim_value(0)]
    call = relax.call_dps_packed(callee := relax.ExternFunc(name), args, [each.ty for each in tensors])
    operator = ZERO_IF_FAILED if else_zero else "commit_state" if unless_failed else "copy_state"
    launch = FallbackLaunch(kernel, _SCHEDULE, (operator,), (), 2 * sum(map(ranges.nominal, sizes)), 0)
    entry = fallback_entry(name, call, [launch], compilation.axes, ranges)
    compilation.calls[callee] = EmittedCall(entry, set(), fallbacks=[launch])
    return call


def _program(count: int, flags: int, else_zero: bool) -> Program:
    name, numbers = f"copy_{count}_tensors_{flags}_flags" + "_or_zero" * else_zero, range(count)
    parameters = [f"const unsigned char* in{at}, unsigned char* out{at}, long long size{at}" for at in numbers]
    source = _SOURCE.format(
        threads=_THREADS,
        name=name,
        parameters=", ".join(parameters + ["volatile unsigned char* flags"] * bool(flags)),
        wait=WAIT,
        leave=_LEAVE_IF_FAILED.format(count=flags, threads=_THREADS, zeros=_ZEROS * else_zero) if flags else "",
        copies="".join(map(_COPY.format, numbers)),
    )
    args: list[Argument] = []
    for at in numbers:
        args += [
            Pointer(f"in{at}", _VECTOR_BYTES),
            Pointer(f"out{at}", _VECTOR_BYTES),
            Scalar(symbol(f"size{at}"), "int64"),
        ]
    args += [Pointer(FLAGS, alignment=1)] * bool(flags)
    sizes: list[Size] = [symbol(f"size{at}") for at in numbers]
    largest = functools.reduce(maximum, sizes)
    blocks = minimum(ceil_div(largest, _THREADS * _VECTOR_BYTES), _MOST_BLOCKS)
    return Program(source, (Launch(name, (blocks, 1, 1), (_THREADS, 1, 1), 0, tuple(args)),))
