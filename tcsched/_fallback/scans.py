"""The fallback's cumsum and cumprod.

Both of TVM's CUDA scans have races: one counts on a warp running in step, and the other keeps each thread's indices in
global memory. Here a thread takes a whole row, which suits what models scan: positions in a sequence.
"""

import math
import operator

import tvm
from tvm import relax, te, tirx

from tcsched._graph.exprs import dtype_of, op_name
from tcsched._tvm.aliases import Buffer, Expr, PrimExpr, Stmt

_THREADS = 128
_SCANS = {"cumsum": (operator.add, 0), "cumprod": (operator.mul, 1)}


def lower_scans(mod: tvm.IRModule) -> tvm.IRModule:
    others = [name for name in tvm.ir.Op.list_op_names() if name.removeprefix("relax.") not in _SCANS]
    return relax.transform.LegalizeOps({f"relax.{name}": _legalized for name in _SCANS}, skip_ops=others)(mod)


def _legalized(builder: relax.BlockBuilder, call: Expr) -> Expr:
    def scan(x: te.Tensor) -> te.Tensor:
        shape = [math.prod(x.shape)] if call.attrs.axis is None else list(x.shape)
        axis = (call.attrs.axis or 0) % len(shape)
        return te.extern(shape, [x], lambda ins, outs: _scan_rows(call, ins[0], outs[0], axis), dtype=dtype_of(call))

    return builder.call_te(scan, call.args[0], primfunc_name_hint=op_name(call))


def _scan_rows(call: Expr, x: Buffer, out: Buffer, axis: int) -> Stmt:
    combine, identity = _SCANS[op_name(call)]
    dtype = dtype_of(call)
    wide = "float32" if dtype.endswith("float16") else dtype
    one = tirx.IntImm("int64", 1)
    length, inner = out.shape[axis], math.prod(out.shape[axis + 1 :], start=one)
    rows = math.prod(out.shape[:axis], start=inner)
    block, thread, step = (tirx.Var(name, "int64") for name in ("block", "thread", "step"))
    row = block * _THREADS + thread
    offset = (row // inner * length + step) * inner + row % inner
    total = tirx.decl_buffer((1,), wide, "total", scope="local", layout=None)

    take_in = tirx.BufferStore(total, combine(total[0], x[_indices(x, offset)].astype(wide)), [0])
    give_out = tirx.BufferStore(out, total[0].astype(dtype), _indices(out, offset))
    body = tirx.SeqStmt([give_out, take_in] if call.attrs.exclusive else [take_in, give_out])
    body = tirx.SeqStmt(
        [
            tirx.AllocBuffer(total),
            tirx.BufferStore(total, tirx.const(identity, wide), [0]),
            tirx.For(step, one - 1, length, tirx.ForKind.SERIAL, body),
        ]
    )
    body = tirx.IfThenElse(row < rows, body, None)
    for var, extent, tag in (
        (thread, one * _THREADS, "threadIdx.x"),
        (block, (rows - 1) // _THREADS + 1, "blockIdx.x"),
    ):
        body = tirx.AttrStmt(tirx.IterVar(tvm.ir.Range(one - 1, extent), var, 1, tag), "thread_extent", extent, body)
    return body


def _indices(buffer: Buffer, offset: PrimExpr) -> list[PrimExpr]:
    shape = list(buffer.shape)
    return [offset // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
