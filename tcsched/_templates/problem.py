"""What a template is given, read from a compute definition, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import te, tirx

from tcsched._errors import Refused
from tcsched._runtime.kernel import Launch
from tcsched._templates.compute import WORKLOAD_ATTRIBUTE
from tcsched._workloads.gemm.access import Access
from tcsched._workloads.gemm.views import GemmView, view_of
from tcsched._workloads.records import TensorSpec
from tcsched._workloads.spec import as_workload


@dataclass(frozen=True)
class Program:
    source: str
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Problem:
    view: GemmView
    tensors: dict[str, Any]  # each te.Tensor by its name in the accesses: x, w, the epilogue's, and out
    extras: tuple[Access, ...]  # what the epilogue reads beside the sum
    out: Access  # the view's output, in the dtype that the epilogue gives
    _body: Any
    _variables: tuple[Any, ...]

    def epilogue(self, total: Any, extra_values: Sequence[Any]) -> Any:
        """One output element, from its sum and the value of each of `extras` there."""
        return substitute(self._body, self._variables, (total, *extra_values))


def problem_of(output: Any) -> Problem:
    """Read a product, and the elementwise stages that lead from it to `output`."""
    products = [tensor for tensor in _ancestors(output) if _is_product(tensor)]
    if len(products) != 1:
        raise Refused(f"a schedule takes one tcsched.topi product, and {output.op.name} has {len(products)} behind it.")
    (product,) = products
    view = view_of(as_workload(str(product.op.attrs[WORKLOAD_ATTRIBUTE])))
    if not tvm_ffi.structural_equal(output.shape, product.shape):
        raise Refused(f"{output.op.name} has the shape {output.shape}, not the product's {product.shape}.")
    reader = _EpilogueReader(view, product, [axis.var for axis in output.op.axis])
    body = reader.read(output, reader.index)
    out = replace(view.out, tensor=replace(view.out.tensor, dtype=str(output.dtype)))
    operands = list(product.op.input_tensors)
    if not all(isinstance(operand.op, te.PlaceholderOp) for operand in operands):
        raise Refused("the product's operands must be placeholders: compute them in a kernel of their own.")
    tensors = {"x": operands[0], "w": operands[-1], **reader.tensors, "out": output}
    return Problem(view, tensors, tuple(reader.extras), out, body, (reader.total, *reader.extras.values()))


class _EpilogueReader:
    """Inlines elementwise stages, leaving a variable for the sum and one for each placeholder's element."""

    def __init__(self, view: GemmView, product: Any, index: list[Any]) -> None:
        self.view, self.product, self.index = view, product, index
        self.total = tirx.Var("total", str(product.dtype))
        self.tensors: dict[str, Any] = {}
        self.extras: dict[Access, Any] = {}

    def read(self, tensor: Any, indices: Sequence[Any]) -> Any:
        if tensor.op.same_as(self.product.op):
            for dim, found in enumerate(self._dims(tensor, indices)):
                if found != dim and self.view.workload.output_shape[dim] != 1:
                    raise Refused("only elementwise stages can be fused after a product, not one that moves elements.")
            return self.total
        if isinstance(tensor.op, te.PlaceholderOp):
            return self._extra(tensor, self._dims(tensor, indices))
        if not isinstance(tensor.op, te.ComputeOp) or tensor.op.reduce_axis:
            raise Refused(f"{tensor.op.name} is not elementwise, so it cannot be fused after a product.")
        body = substitute(tensor.op.body[tensor.value_index], [axis.var for axis in tensor.op.axis], indices)
        inlined = tvm_ffi.structural_map(body, (tvm.ir.Call, self._inline))
        if any(var.same_as(own) for var in tirx.analysis.undefined_vars(inlined) for own in self.index):
            raise Refused(f"{tensor.op.name} computes with its own index, so it cannot be fused after a product.")
        return inlined

    def _inline(self, call: Any) -> Any:
        is_load = getattr(call.op, "name", None) == "te.tensor_load"
        return self.read(call.args[0], list(call.args)[1:]) if is_load else call

    def _dims(self, tensor: Any, indices: Sequence[Any]) -> list[int | None]:
        """The output dimension that each index follows, or None for a constant 0."""
        dims = [next((dim for dim, var in enumerate(self.index) if var.same_as(index)), None) for index in indices]
        followed = [dim for dim in dims if dim is not None]
        constants = [index for index, dim in zip(indices, dims, strict=True) if dim is None]
        if len(set(followed)) != len(followed) or any(getattr(index, "value", None) != 0 for index in constants):
            raise Refused(f"{tensor.op.name} is not read elementwise or by broadcast, so it cannot be fused.")
        return dims

    def _extra(self, tensor: Any, dims: list[int | None]) -> Any:
        name = next((name for name, known in self.tensors.items() if known.same_as(tensor)), None)
        if name is None:
            # Our own tensors keep their names. A user's name never reaches generated code.
            own = [spec.name for spec in self.view.workload.inputs[2:] if spec.name not in self.tensors]
            name = str(tensor.op.name) if tensor.op.name in own else f"extra{len(self.tensors)}"
            self.tensors[name] = tensor
        output_shape = self.view.workload.output_shape
        sizes = zip(tensor.shape, dims, strict=True)
        shape = tuple(int(size) if isinstance(size, tirx.IntImm) else output_shape[dim or 0] for size, dim in sizes)
        access = self.view.beside_output(TensorSpec(name, shape, str(tensor.dtype)), dims)
        return self.extras.setdefault(access, tirx.Var(name, str(tensor.dtype)))


def _is_product(tensor: Any) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and WORKLOAD_ATTRIBUTE in tensor.op.attrs


def _ancestors(tensor: Any) -> list[Any]:
    found = [tensor]
    for known in found:
        found += [source for source in known.op.input_tensors if not any(source.op.same_as(f.op) for f in found)]
    return found


def substitute(expression: Any, variables: Sequence[Any], values: Sequence[Any]) -> Any:
    def replacement(var: Any) -> Any:
        return next((value for own, value in zip(variables, values, strict=True) if own.same_as(var)), var)

    return tvm_ffi.structural_map(expression, (tirx.Var, replacement))
