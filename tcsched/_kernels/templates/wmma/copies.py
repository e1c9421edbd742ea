"""Vectorized loops become single loads, stores and cp.async instructions.

TVM's vectorizer would have to prove each gather's alignment from its index arithmetic, and falls back to scalars in
silence where it cannot. The view has already settled that a vector is aligned, contiguous, and all inside its tensor
or all outside, so its first element stands for all of it.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._base.dtypes import itemsize
from tcsched._kernels.templates.gemm.problem import substitute
from tcsched._kernels.templates.wmma import nodes
from tcsched._kernels.templates.wmma.intrinsics import STAGING_SCOPE
from tcsched._tvm.aliases import PrimExpr, Stmt, Var
from tcsched._workloads.gemm.access import VECTOR_BYTES

BLOCK_BARRIER = "tcsched_block_barrier"  # every kernel of this template calls it, so it also marks their source
_C_TYPES = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
_COPY = """
__device__ __forceinline__ void {name}(void* to, const void* from, bool inside) {{
  {type} vector = {{}};
  if (inside) vector = *static_cast<const {type}*>(from);
  *static_cast<{type}*>(to) = vector;
}}
"""
_COPY_ASYNC = """
__device__ __forceinline__ void {name}(void* to, const void* from, bool inside) {{
  asm volatile("{{ .reg .pred zero; setp.eq.b32 zero, %2, 0; "
               "cp.async.{cache}.shared.global [%0], [%1], {size}, zero; }}"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"((int)inside) : "memory");
}}
"""
_STATEMENT = "\n__device__ __forceinline__ void {name}() {{ {code}; }}\n"


def lower_vectors(statement: Stmt) -> Stmt:
    """After this, shared memory is reached only through pointers."""

    def lower(loop: Stmt) -> Stmt:
        return _lower(loop.body, loop.loop_var, int(loop.extent)) if loop.kind == tirx.ForKind.VECTORIZED else loop

    def lower_single(store: Stmt) -> Stmt:
        # A vector of one element has lost its loop.
        if isinstance(store.value, tvm.ir.TensorLoad) and store.value.source.scope() == STAGING_SCOPE:
            return _copy(store.buffer[store.indices[0]], store.value, 1)
        return store

    without_vectors = tvm_ffi.structural_map(statement, (tirx.For, lower))
    return tvm_ffi.structural_map(without_vectors, (tirx.BufferStore, lower_single))


def commit_copies() -> Stmt:
    return _inline("tcsched_commit_copies", 'asm volatile("cp.async.commit_group;" ::: "memory")')


def wait_for_copies(pending: int) -> Stmt:
    """Wait until at most `pending` groups of this thread's copies are unfinished."""
    return _inline(f"tcsched_wait_for_copies_{pending}", f'asm volatile("cp.async.wait_group {pending};" ::: "memory")')


def block_barrier() -> Stmt:
    return _inline(BLOCK_BARRIER, "__syncthreads()")


def warp_barrier() -> Stmt:
    return _inline("tcsched_warp_barrier", "__syncwarp()")


def _inline(name: str, code: str) -> Stmt:
    return tirx.Evaluate(cuda_func_call(name, source_code=_STATEMENT.format(name=name, code=code)))


def _lower(statement: Stmt, lane: Var, length: int) -> Stmt:
    def first(expression: PrimExpr) -> PrimExpr:
        return substitute(expression, [lane], [tirx.const(0, "int32")])

    if isinstance(statement, tirx.IfThenElse):
        return tirx.IfThenElse(first(statement.condition), _lower(statement.then_case, lane, length), None)
    target, value = first(statement.buffer[statement.indices[0]]), statement.value
    inside, source = _guard_and_load(value)
    if _reads_a_vector(statement, source, lane):
        return _copy(target, first(source), length, first(inside))
    # Each element is worked out in a register, and they are stored together.
    packed = nodes.buffer("packed", [length], statement.buffer.dtype, "local")
    fill = nodes.loop(lane, length, tirx.BufferStore(packed, value, [lane]), tirx.ForKind.UNROLLED)
    return tirx.SeqStmt([tirx.AllocBuffer(packed), fill, _copy(target, packed[0], length)])


def _guard_and_load(value: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
    """A gather's value is a load from global memory, perhaps only where a condition holds and else zero."""
    is_guarded = isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "").endswith("if_then_else")
    if is_guarded and isinstance(value.args[1], tvm.ir.TensorLoad) and value.args[1].source.scope() == "global":
        return value.args[0], value.args[1]
    return tirx.const(True), value


def _reads_a_vector(store: Stmt, source: PrimExpr, lane: Var) -> bool:
    """Whether the values come from neighbours in one buffer. An epilogue's, or a transposed patch's, do not."""
    if store.buffer.scope() == "global" or not isinstance(source, tvm.ir.TensorLoad):
        return False
    if source.source.scope() != "local":
        return True
    (index,) = source.indices
    return tvm.sym.Analyzer().can_prove_equal(substitute(index, [lane], [lane + 1]) - index, 1)


def _copy(target: PrimExpr, source: PrimExpr, length: int, inside: PrimExpr = True) -> Stmt:
    nbytes = length * itemsize(str(target.ty.dtype))
    if source.source.scope() == "global" and target.source.scope() != "local":
        name = f"tcsched_copy_async_{nbytes}"
        # Only the widest copy may bypass L1.
        code = _COPY_ASYNC.format(name=name, size=nbytes, cache="cg" if nbytes == VECTOR_BYTES else "ca")
    else:
        name = f"tcsched_copy_{nbytes}"
        code = _COPY.format(name=name, type=_C_TYPES[nbytes])
    return tirx.Evaluate(cuda_func_call(name, _pointer(target), _pointer(source), inside, source_code=code))


def _pointer(element: PrimExpr) -> PrimExpr:
    """TVM would shrink an allocation to the last element whose address is taken, but not one under `access_ptr`."""
    if element.source.scope() == "global":
        return tirx.address_of(element)
    return element.source.access_ptr("rw", offset=element.indices[0])
