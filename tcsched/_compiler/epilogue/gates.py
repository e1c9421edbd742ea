"""Finding a gate after a GEMM: an activation of one half of its columns, times the other half."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from tvm import relax

from tcsched._compiler.epilogue.steps import RELAX_STEPS
from tcsched._compiler.graph.exprs import RESHAPES, dtype_of, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.views import static_slices
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.epilogue import GATES

_GATE_OF_OPERATOR = {operator: gate for gate in GATES for operator in RELAX_STEPS[gate].operators}
_FLOATS = ("float16", "float32")


@dataclass(frozen=True, eq=False)
class Gate:
    activation: str
    is_last: bool  # whether it is the second half that is activated
    variables: tuple[Expr, ...]  # that it covers. The last is its result


def gates_after(graph: Graph, var: Expr, columns: Dim, taken: Container[Expr]) -> Iterator[Gate]:
    """The gate of `var`'s halves, if nothing else reads them: first with all the casts after it, then with fewer."""
    if not (halves := _halves(graph, var, columns, taken)):
        return
    branches = [[half, *_followers(graph, half, (*_GATE_OF_OPERATOR, "astype", *RESHAPES), taken)] for half in halves]
    product, other = (graph.sole_user(branch[-1]) for branch in branches)
    if product is None or other is None or not product.same_as(other) or product in taken:
        return
    if op_name(graph.given(product)) != "multiply":
        return
    if not all(same_shape(shape_of(branch[-1]), shape_of(product)) for branch in branches):
        return
    operators = [(half, op_name(graph.given(each))) for half, branch in enumerate(branches) for each in branch]
    activations = [(_GATE_OF_OPERATOR[name], half) for half, name in operators if name in _GATE_OF_OPERATOR]
    if len(activations) == 1:
        (activation, half), after = activations[0], _followers(graph, product, ("astype", *RESHAPES), taken)
        for count in range(len(after), -1, -1):
            yield Gate(activation, half == 1, (*branches[0], *branches[1], product, *after[:count]))


def _halves(graph: Graph, var: Expr, columns: Dim, taken: Container[Expr]) -> list[Expr]:
    """The slices that are the first and the second half of each row, if those are all that read `var`."""
    shape, users = shape_of(var), graph.users(var)
    if not isinstance(var, relax.DataflowVar) or len(users) != 2 or dtype_of(var) not in _FLOATS:
        return []
    if not isinstance(columns, int) or not shape or not same_shape(shape[-1:], [columns]):
        return []
    found = {}
    for user in users:
        call = graph.given(user)
        slices = static_slices(call) if op_name(call) == "strided_slice" and user not in taken else None
        if slices and all(axis == len(shape) - 1 or part == range(shape[axis]) for axis, part in slices.items()):
            found[slices.get(len(shape) - 1)] = user
    wanted = range(columns // 2), range(columns // 2, columns)
    return [found[half] for half in wanted] if columns % 2 == 0 and set(found) == set(wanted) else []


def _followers(graph: Graph, var: Expr, operators: Container[str], taken: Container[Expr]) -> list[Expr]:
    """The values that these operators make of `var` one after another, while each has one user and is a float."""
    found = []
    while (user := graph.sole_user(var)) is not None and user not in taken:
        if op_name(graph.given(user)) not in operators or dtype_of(user) not in _FLOATS or shape_of(user) is None:
            break
        found.append(var := user)
    return found
