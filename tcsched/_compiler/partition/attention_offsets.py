"""Numbers that only the GPU knows, such as a cache's length, as variables in the bounds of a band."""

import functools

from tvm import relax, tirx

from tcsched._compiler.graph.exprs import axis_names, cast, dims_of, size_of, with_axes
from tcsched._tvm.aliases import Dim, Expr


class Offsets:
    """A variable stands for a tensor of integers that holds one number, or one for each sequence of the batch."""

    def __init__(self, batch: Dim) -> None:
        self.batch = batch
        self._variables: dict[Expr, Dim] = {}

    def variable_for(self, tensor: Expr) -> Dim:
        return self._variables.setdefault(tensor, tirx.Var(f"<offset {len(self._variables)}>", "int64"))

    def appear_in(self, bound: Dim) -> bool:
        return any(each.name in axis_names(bound) for each in self._variables.values())

    def as_tensor(self, bound: Dim) -> Expr:
        """The values of a sum of variables and extents, in an int64 vector that broadcasts to the batch."""
        zeros = dict.fromkeys((variable.name for variable in self._variables.values()), 0)
        extents = with_axes(bound, zeros)
        terms = [relax.op.arange(extents, extents + 1, 1, "int64")]
        for tensor, variable in self._variables.items():
            if factor := with_axes(bound - extents, {**zeros, variable.name: 1}):
                vector = relax.op.reshape(cast(tensor, "int64"), [size_of(dims_of(tensor))])
                terms.append(vector if factor == 1 else vector * relax.const(factor, "int64"))
        return functools.reduce(relax.op.add, terms)
