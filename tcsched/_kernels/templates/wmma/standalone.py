"""The kernel as a TIR function of a user's own tensors, for `tcsched.topi`. TVM builds it, and writes its launches."""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from tcsched._base.sizes import Symbolic, bind
from tcsched._cuda.gpus import Gpu
from tcsched._kernels.templates.alternatives import Alternative, alternatives
from tcsched._kernels.templates.gemm.problem import Problem, problem_of
from tcsched._kernels.templates.wmma import nodes
from tcsched._kernels.templates.wmma.codegen import lowered
from tcsched._kernels.templates.wmma.definition import flat_buffer
from tcsched._kernels.templates.wmma.reduction import reduction
from tcsched._kernels.templates.wmma.tiling import Tiling
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import WORKSPACE
from tcsched._tvm.aliases import Buffer, PrimExpr, PrimFunc, Stmt, Tensor
from tcsched._tvm.sizes import as_tir, truth
from tcsched._tvm.statements import addresses_of, require
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import MAX_EXTENT


def standalone_function(problem: Problem, gpu: Gpu, config: Config, parameters: Sequence[Tensor]) -> PrimFunc:
    """`parameters` has each of the problem's te.Tensors once, in the order that the function is to take them."""
    # A tensor may be read twice, as in x × x. The user's names stay out of generated code.
    names = {tensor.op: name for name, tensor in reversed(problem.tensors.items())}
    # LLVM would take a declared alignment for granted, and drop the check of it.
    by_op = {t.op: nodes.buffer(names[t.op], t.shape, t.dtype, data_alignment=1) for t in parameters}
    buffers = {name: by_op[tensor.op] for name, tensor in problem.tensors.items()}

    extents: dict[str, PrimExpr] = {}
    checks = []
    for name, access in _accesses(problem).items():
        for size, actual in zip(access.tensor.shape, buffers[name].shape, strict=True):
            if str(size) in problem.view.workload.dynamic:
                extents.setdefault(str(size), actual.astype("int64"))
            if isinstance(size, Symbolic):
                is_right = tirx.EQ(bind(size, extents), actual.astype("int64"))
                checks.append(_check(is_right, f"{name} has the wrong shape"))
    *others, last = alternatives(problem.view.workload, gpu, config)
    for role in Role if extents else ():
        extent = bind(view_of(last.workload).extent(role), extents)
        if not isinstance(extent, int):
            checks.append(_check(tirx.all(extent >= 1, extent <= MAX_EXTENT), f"extents run from 1 to {MAX_EXTENT}"))
    checks += _address_checks(buffers)

    def launching(alternative: Alternative) -> tuple[Stmt, PrimFunc]:
        own = problem_of(problem.tensors["out"], alternative.workload)
        return _launches(own, gpu, alternative.config, buffers, extents)

    body, kernel = launching(last)
    for other in others:
        body = tirx.IfThenElse(truth(as_tir(other.condition, extents)), launching(other)[0], body)
    return tirx.PrimFunc(list(by_op.values()), tirx.SeqStmt([*checks, body]), attrs=kernel.attrs)


def _accesses(problem: Problem) -> dict[str, Access]:
    return {access.tensor.name: access for access in (problem.view.a, problem.view.b, *problem.extras, problem.out)}


def _launches(
    problem: Problem, gpu: Gpu, config: Config, buffers: dict[str, Buffer], extents: dict[str, PrimExpr]
) -> tuple[Stmt, PrimFunc]:
    """The statement that makes one config's launches, and the function that it was taken from."""
    tiling = Tiling(problem, gpu, config)
    kernel, accesses = lowered(tiling), _accesses(problem)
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
    return tirx.SeqStmt([*bindings, *views, *launches]), kernel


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
