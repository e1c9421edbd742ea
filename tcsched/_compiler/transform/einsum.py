"""An einsum of two tensors, as one batched matmul between transposes."""

import string
from collections.abc import Sequence

from tvm import relax

from tcsched._compiler.graph.exprs import dtype_of, is_float, same_shape, shape_of, size_of
from tcsched._tvm.aliases import Dim, Expr


def einsum_as_matmul(call: Expr) -> Expr | None:
    read = _read(call)
    if read is None or len(read[0]) != 2 or not is_float(dtype_of(call)):
        return None
    (left, right), output, sizes = read
    batch = [letter for letter in output if letter in left and letter in right]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    summed = [letter for letter in left if letter in right and letter not in output]
    if not summed or not set(rows + columns) <= set(output) or any(len(set(t)) < len(t) for t in (left, right)):
        return None

    def as_matrices(operand: Expr, term: str, outer: list[str]) -> Expr:
        ordered = relax.op.permute_dims(operand, [term.index(letter) for letter in batch + outer + summed])
        return relax.op.reshape(ordered, [size_of([sizes[each] for each in group]) for group in (batch, outer, summed)])

    x, w = call.args[0].fields
    order = batch + rows + columns
    transposed = relax.op.permute_dims(as_matrices(w, right, columns), [0, 2, 1])
    result = relax.op.matmul(as_matrices(x, left, rows), transposed)
    result = relax.op.reshape(result, relax.ShapeExpr([sizes[letter] for letter in order]))
    return relax.op.permute_dims(result, [order.index(letter) for letter in output]) if order else result


def _read(call: Expr) -> tuple[list[str], str, dict[str, Dim]] | None:
    """Each operand's letters, the output's, and each letter's size. None if an axis broadcasts or is unknown."""
    if not isinstance(call.args[0], relax.Tuple):
        return None
    shapes = [shape for shape in map(shape_of, call.args[0].fields) if shape is not None]
    if len(shapes) < len(call.args[0].fields):
        return None
    terms, output = subscripts_of(call.attrs.subscripts, list(map(len, shapes)))
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        if not same_shape([sizes.setdefault(*pair) for pair in zip(term, shape, strict=True)], shape):
            return None
    return terms, output, sizes


def subscripts_of(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Each operand's letters and the output's, with spare letters for the axes that an ellipsis stands for."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    return terms, output.replace("...", spare)
