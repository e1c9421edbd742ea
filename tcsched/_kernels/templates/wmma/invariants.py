"""Values that the K loop does not change are worked out before it.

With run-time extents they take divisions and 64-bit products, which neither TVM nor the CUDA compiler moves out of the
branch round a copy.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._kernels.templates.gemm.problem import substitute
from tcsched._kernels.templates.wmma import nodes
from tcsched._tvm.aliases import PrimExpr, Stmt

_MARK = "tcsched_invariant"
_CONSTRAINTS = {"int32": "r", "int64": "l"}
_PIN = """
__device__ __forceinline__ {dtype}_t tcsched_pin_{dtype}({dtype}_t value) {{
  asm volatile("" : "+{constraint}"(value));
  return value;
}}
"""


def invariant(value: PrimExpr) -> PrimExpr:
    """Marks an integer that depends on the block, the thread and unrolled loops alone."""
    return value if isinstance(value, int | tirx.IntImm) else tirx.call_pure_extern(str(value.ty.dtype), _MARK, value)


def hoist_invariants(body: Stmt) -> tuple[list[Stmt], Stmt]:
    """The statements that set a variable for each marked value, and the body that reads those variables."""
    found: list[tuple[PrimExpr, PrimExpr]] = []

    def variable(call: PrimExpr) -> PrimExpr:
        if not _is_mark(call):
            return call
        value = call.args[1]
        if not any(tvm_ffi.structural_equal(known, value) for known, _ in found):
            found.append((value, tirx.Var("invariant", value.ty)))
        return next(var for known, var in found if tvm_ffi.structural_equal(known, value))

    body = tvm_ffi.structural_map(tvm_ffi.structural_map(body, (tirx.For, _unrolled)), (tvm.ir.Call, variable))
    return [tirx.Bind(var, _pinned(value)) for value, var in found], body


def _is_mark(call: PrimExpr) -> bool:
    return call.op.name == "tirx.call_pure_extern" and call.args[0].value == _MARK


def _unrolled(loop: Stmt) -> Stmt:
    """Written out, if a marked value depends on its variable."""
    calls: list[PrimExpr] = []
    tvm_ffi.structural_walk(loop.body, (tvm.ir.Call, calls.append))
    used = (var for call in filter(_is_mark, calls) for var in tirx.analysis.undefined_vars(call))
    if not any(map(loop.loop_var.same_as, used)):
        return loop
    trips = [substitute(loop.body, [loop.loop_var], [tirx.const(trip)]) for trip in range(int(loop.extent))]
    # A loop of one trip stays, since its annotation says which step of the pipeline it is.
    return nodes.loop(loop.loop_var, 1, nodes.sequence(trips), loop.kind, **loop.annotations)


def _pinned(value: PrimExpr) -> PrimExpr:
    dtype = str(value.ty.dtype)
    source = _PIN.format(dtype=dtype, constraint=_CONSTRAINTS[dtype])
    return cuda_func_call(f"tcsched_pin_{dtype}", value, source_code=source, return_type=dtype)
