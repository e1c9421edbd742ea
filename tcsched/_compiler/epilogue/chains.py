"""Following the elementwise work after a GEMM, for as long as each value has one user.

`FuseOpsByPattern` would need a pattern for every sequence of steps, and it takes a match whole or not at all. A chain
has any steps in any order, and is cut back to the longest part that keeps the model's precision.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from tcsched._compiler.epilogue.steps import Use, read_term
from tcsched._compiler.epilogue.terms import Term
from tcsched._compiler.graph.exprs import RESHAPES, op_name, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr

_LONGEST_CHAIN = 24


@dataclass(frozen=True, eq=False)
class Link:
    """One operator of a chain."""

    term: Term | None  # None for a cast or a reshape
    result: Expr


def chain_after(graph: Graph, var: Expr, channels: Dim, taken: Container[Expr]) -> Iterator[Link]:
    for _ in range(_LONGEST_CHAIN):
        user = graph.sole_user(var)
        call = None if user is None or user in taken else graph.given(user)
        if not op_name(call) or shape_of(user) is None:
            return
        term = read_term(Use(graph, var, call, channels))
        if term is None and op_name(call) not in ("astype", *RESHAPES):
            return
        yield Link(term, user)
        var = user
