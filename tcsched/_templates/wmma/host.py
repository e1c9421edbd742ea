"""The kernel as a function of a user's own tensors, which TVM builds with its default settings."""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from tcsched._gpus import Gpu
from tcsched._runtime.kernel import WORKSPACE, Config
from tcsched._templates.gemm.problem import Problem
from tcsched._templates.wmma import nodes
from tcsched._templates.wmma.codegen import lowered
from tcsched._templates.wmma.definition import flat_buffer
from tcsched._templates.wmma.reduction import reduction
from tcsched._templates.wmma.tiling import Tiling
from tcsched._tvm.aliases import Buffer, PrimExpr, PrimFunc, Stmt, Tensor
from tcsched._tvm.statements import addresses_of, require
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.records import MAX_EXTENT
from tcsched._workloads.sizes import Symbolic, bind


def host_function(problem: Problem, gpu: Gpu, config: Config, parameters: Sequence[Tensor]) -> PrimFunc:
    """`parameters` has each of the problem's te.Tensors once, in the order that the function is to take them."""
    tiling = Tiling(problem, gpu, config)
    kernel = lowered(tiling)
    # A tensor may be read twice, as in x × x. The user's names stay out of generated code.
    names = {tensor.op: name for name, tensor in reversed(problem.tensors.items())}
    # LLVM would take a declared alignment for granted, and drop the check of it.
    by_op = {t.op: nodes.buffer(names[t.op], t.shape, t.dtype, data_alignment=1) for t in parameters}
    buffers = {name: by_op[tensor.op] for name, tensor in problem.tensors.items()}

    extents: dict[str, PrimExpr] = {}
    checks = []
    accesses = {access.tensor.name: access for access in (problem.view.a, problem.view.b, *problem.extras, problem.out)}
    for name, access in accesses.items():
        for size, actual in zip(access.tensor.shape, buffers[name].shape, strict=True):
            if isinstance(size, Symbolic) and size.scale == 1 and len(size.names) == 1:
                extent = extents.setdefault(str(size), actual.astype("int64"))
                checks.append(_check(tirx.EQ(extent, actual.astype("int64")), f"{name} has the wrong shape"))
    for role in Role if extents else ():
        extent = bind(problem.view.extent(role), extents)
        if not isinstance(extent, int):
            checks.append(_check(tirx.all(extent >= 1, extent <= MAX_EXTENT), f"extents run from 1 to {MAX_EXTENT}"))
    checks += _address_checks(buffers)

    bindings = [tirx.Bind(var, extents[key].astype("int32")) for key, var in tiling.extents.items()]
    flat = dict(zip(tiling.accesses, kernel.params[len(bindings) :], strict=True))
    launches = [kernel.body]
    if (workspace := flat.pop(WORKSPACE, None)) is not None:  # TVM takes it from the device's workspace pool
        flat |= {name: flat_buffer(tiling, access) for name, access in accesses.items() if name not in flat}
        launches = [
            tirx.AllocBuffer(workspace),
            *launches,
            reduction(problem, tiling, workspace, flat, config["split_k"]),
        ]
    views = [tirx.DeclBuffer(buffer, data=buffers[name].data) for name, buffer in flat.items()]
    body = tirx.SeqStmt([*checks, *bindings, *views, *launches])
    return tirx.PrimFunc(list(by_op.values()), body, attrs=kernel.attrs)


def _address_checks(buffers: dict[str, Buffer]) -> Iterator[Stmt]:
    """TVM checks shapes and strides, but a misaligned tensor would fault and an overlap would give wrong values."""
    setup, starts = addresses_of(list(buffers.values()))
    yield from setup
    spans = {}
    for (name, buffer), start in zip(buffers.items(), starts, strict=True):
        elements = math.prod(size.astype("int64") for size in buffer.shape)
        spans[name] = start, start + elements * buffer.dtype.itemsize
    out_start, out_end = spans["out"]
    for name, (start, end) in spans.items():
        yield _check(start % VECTOR_BYTES < 1, f"{name} must be {VECTOR_BYTES}-byte aligned")
        if name != "out":
            yield _check(tirx.any(end <= out_start, out_end <= start), f"the output must not overlap {name}")


def _check(condition: PrimExpr, message: str) -> Stmt:
    return require(condition, f"tcsched: {message}.")
