"""The layers that choose by rank or by a threshold, and the scores that they choose by."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import relax

from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.exprs import GEMMS, dtype_of, is_float, op_name
from tcsched._compiler.graph.extra_operators import NON_MAX_SUPPRESSION
from tcsched._compiler.graph.layers import label_of
from tcsched._compiler.graph.rewrite import Graph, variables_in
from tcsched._compiler.graph.views import VIEWS
from tcsched._tvm.aliases import Expr

_BY_RANK = ("argmax", "argmin", "argsort", "topk", "dynamic_topk", NON_MAX_SUPPRESSION)
_BY_THRESHOLD = ("greater", "greater_equal", "less", "less_equal")
_MOVES = ("", "split", *VIEWS)  # the first is a part of a tuple


@dataclass(frozen=True)
class Ranking:
    scores: set[int]  # the layers that compute the floats that it reads
    is_final: bool  # whether no matmul or convolution follows it


def rankings_in(graph: Graph, results: Mapping[int, Expr], sources: Sequence[list[int]]) -> dict[int, Ranking]:
    """By layer. A threshold inside a network is left out, since it may be no more than a ReLU."""
    multiplied: set[Expr] = set()
    finals: dict[int, bool] = {}
    operators = defaultdict(set)
    for var, value in ((binding.var, binding.value) for binding in reversed(graph.bindings)):
        name, label = op_name(value), label_of(var)
        operators[label].add(name)
        is_subgraph = isinstance(value, relax.Call) and not name  # a branch or a loop, which may hold any layers
        if name in (*GEMMS, ATTENTION) or is_subgraph or var in multiplied:
            multiplied.update(variables_in(value))
        chooses = name in _BY_RANK or (name in _BY_THRESHOLD and var not in multiplied)
        if chooses and label is not None and is_float(dtype_of(value.args[0])):
            finals[label] = finals.get(label, True) and var not in multiplied

    def scores_of(label: int) -> set[int]:
        """A layer that only moves or chooses may have several results, so the search goes on behind it."""
        seen, pending, scores = set(), list(sources[label]), set()
        while pending:
            if (source := pending.pop()) not in seen:
                seen.add(source)
                if source in finals or operators[source].issubset(_MOVES):
                    pending += sources[source]
                elif source in results and is_float(dtype_of(results[source])):
                    scores.add(source)
        return scores

    return {label: Ranking(scores_of(label), is_final) for label, is_final in finals.items()}
