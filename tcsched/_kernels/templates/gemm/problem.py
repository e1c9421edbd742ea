"""What a GEMM template's code generator is given, read from a compute definition."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tvm
import tvm_ffi
from tvm import te, tirx

from tcsched._base.errors import Refused
from tcsched._kernels.templates.gemm.compute import (
    EPILOGUE_ATTRIBUTE,
    WORKLOAD_ATTRIBUTE,
    define,
    device_epilogue,
    device_gate,
    placeholders,
)
from tcsched._kernels.templates.gemm.rotary import RotaryInside
from tcsched._runtime.kernel import Config
from tcsched._tvm.aliases import PrimExpr, Tensor, Var
from tcsched._tvm.floats import is_tensor_read, opaque, with_floats_as_written
from tcsched._workloads.gemm.access import Access
from tcsched._workloads.gemm.pixel_boxes import tiled_view
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import TensorSpec, Workload
from tcsched._workloads.spec import as_workload


@dataclass(frozen=True)
class Problem:
    view: GemmView
    tensors: dict[str, Tensor]  # each te.Tensor by its name in the accesses: x, w, the epilogue's, and out
    extras: tuple[Access, ...]  # what the epilogue reads beside the accumulator
    out: Access  # the view's output, in the dtype that the epilogue gives
    _body: PrimExpr
    _variables: tuple[PrimExpr, ...]
    rotary: RotaryInside | None = None  # what the kernel does once it has stored a tile of the output

    def epilogue(self, accumulator: PrimExpr, extra_values: Sequence[PrimExpr]) -> PrimExpr:
        """One output element, from its accumulator and the value of each of `extras` there."""
        return substitute(self._body, self._variables, (accumulator, *extra_values))

    @property
    def gate(self) -> Callable[[PrimExpr, PrimExpr], PrimExpr] | None:
        """If there is one, it makes an output of what `epilogue` gives in each half of the columns."""
        return functools.partial(device_gate, self.view.workload) if self.view.workload.gate else None


def problem_of_workload(workload: Workload, config: Config | None = None) -> Problem:
    after_norm = replace(view_of(workload).workload, norm=None)
    return problem_of(define(after_norm, placeholders(after_norm)), workload, config)


def problem_of(output: Tensor, resized: Workload | None = None, config: Config | None = None) -> Problem:
    """Read a GEMM and the elementwise stages that lead to `output`. `resized` is the GEMM at other typical extents."""
    gemms = [tensor for tensor in _ancestors(output) if _is_gemm(tensor)]
    if len(gemms) != 1:
        raise Refused(
            f"a schedule takes one tcsched.topi GEMM or conv, and {output.op.name} has {len(gemms)} behind it."
        )
    (gemm,) = gemms
    view = tiled_view(view_of(resized or as_workload(str(gemm.op.attrs[WORKLOAD_ATTRIBUTE]))), config or {})
    if not tvm_ffi.structural_equal(output.shape, gemm.shape):
        raise Refused(f"{output.op.name} has the shape {output.shape}, not the GEMM's {gemm.shape}.")
    reader = _EpilogueReader(view, gemm, [axis.var for axis in output.op.axis])
    body = reader.read(output, reader.index)
    out_dtype = view.workload.out if view.workload.gate else str(output.dtype)
    out = replace(view.out, tensor=replace(view.out.tensor, dtype=out_dtype))
    operands = list(gemm.op.input_tensors)
    if not all(isinstance(operand.op, te.PlaceholderOp) for operand in operands):
        raise Refused("the GEMM's operands must be placeholders: compute them in a kernel of their own.")
    tensors = {"x": operands[0], "w": operands[-1], **reader.tensors, "out": output}
    return Problem(view, tensors, tuple(reader.extras), out, body, (reader.accumulator, *reader.extras.values()))


class _EpilogueReader:
    """Inlines elementwise stages, leaving a variable for the accumulator and one for each placeholder's element."""

    def __init__(self, view: GemmView, gemm: Tensor, index: list[PrimExpr]) -> None:
        self.view, self.gemm, self.index = view, gemm, index
        self.accumulator = tirx.Var("accumulator", str(gemm.dtype))
        self.tensors: dict[str, Tensor] = {}
        self.extras: dict[Access, PrimExpr] = {}

    def read(self, tensor: Tensor, indices: Sequence[PrimExpr]) -> PrimExpr:
        if tensor.op.same_as(self.gemm.op):
            for dim, found in enumerate(self._dims(tensor, indices)):
                if found != dim and self.view.workload.result_shape[dim] != 1:
                    raise Refused("only elementwise stages can be fused after a GEMM, not one that moves elements.")
            return self.accumulator
        if isinstance(tensor.op, te.PlaceholderOp):
            return self._extra(tensor, self._dims(tensor, indices))
        if not isinstance(tensor.op, te.ComputeOp) or tensor.op.reduce_axis:
            raise Refused(f"{tensor.op.name} is not elementwise, so it cannot be fused after a GEMM.")
        if EPILOGUE_ATTRIBUTE in tensor.op.attrs:
            body = device_epilogue(self.view.workload, tensor.op)
        else:
            body = with_floats_as_written(tensor.op.body[tensor.value_index], opaque)
        body = substitute(body, [axis.var for axis in tensor.op.axis], indices)
        inlined = tvm_ffi.structural_map(body, (tvm.ir.Call, self._inline))
        if any(var.same_as(own) for var in tirx.analysis.undefined_vars(inlined) for own in self.index):
            raise Refused(f"{tensor.op.name} computes with its own index, so it cannot be fused after a GEMM.")
        return inlined

    def _inline(self, call: PrimExpr) -> PrimExpr:
        return self.read(call.args[0], list(call.args)[1:]) if is_tensor_read(call) else call

    def _dims(self, tensor: Tensor, indices: Sequence[PrimExpr]) -> list[int | None]:
        """The output dimension that each index follows, or None for a constant 0."""
        dims = [next((dim for dim, var in enumerate(self.index) if var.same_as(index)), None) for index in indices]
        followed = [dim for dim in dims if dim is not None]
        constants = [index for index, dim in zip(indices, dims, strict=True) if dim is None]
        if len(set(followed)) != len(followed) or any(getattr(index, "value", None) != 0 for index in constants):
            raise Refused(f"{tensor.op.name} is not read elementwise or by broadcast, so it cannot be fused.")
        return dims

    def _extra(self, tensor: Tensor, dims: list[int | None]) -> PrimExpr:
        name = next((name for name, known in self.tensors.items() if known.same_as(tensor)), None)
        if name is None:
            # Our own tensors keep their names. A user's name never reaches generated code.
            own = [spec.name for spec in self.view.workload.epilogue_specs if spec.name not in self.tensors]
            name = str(tensor.op.name) if tensor.op.name in own else f"extra{len(self.tensors)}"
            self.tensors[name] = tensor
        result_shape = self.view.workload.result_shape
        sizes = zip(tensor.shape, dims, strict=True)
        shape = tuple(int(size) if isinstance(size, tirx.IntImm) else result_shape[dim or 0] for size, dim in sizes)
        access = self.view.beside_output(TensorSpec(name, shape, str(tensor.dtype)), dims)
        return self.extras.setdefault(access, tirx.Var(name, str(tensor.dtype)))


def _is_gemm(tensor: Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and WORKLOAD_ATTRIBUTE in tensor.op.attrs


def _ancestors(tensor: Tensor) -> list[Tensor]:
    found = [tensor]
    for known in found:
        found += [source for source in known.op.input_tensors if not any(source.op.same_as(f.op) for f in found)]
    return found


def substitute(expression: PrimExpr, variables: Sequence[Var], values: Sequence[PrimExpr]) -> PrimExpr:
    def replacement(var: Var) -> PrimExpr:
        return next((value for own, value in zip(variables, values, strict=True) if own.same_as(var)), var)

    return tvm_ffi.structural_map(expression, (tirx.Var, replacement))
