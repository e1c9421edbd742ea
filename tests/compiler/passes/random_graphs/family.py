"""How these graphs are compiled, and where their matmuls must run."""

import contextlib
import functools

import tcsched
from tcsched import strategy
from tcsched._compiler.codegen.emitted import MISSED
from tcsched._compiler.graph.exprs import GEMMS
from tests.compiler.fallback.random_graphs.check import Family
from tests.compiler.fallback.random_graphs.generate import generate
from tests.compiler.passes.random_graphs.generate import draw_graph
from tests.compiler.passes.random_graphs.graph import gpu_for

_CONTRACTIONS = (*GEMMS, "einsum")


class TensorCores(Family):
    together = 1  # a cast, a pin and a report are a whole library's
    generate = staticmethod(functools.partial(generate, draw=draw_graph))

    def gpu_for(self, seed):
        return gpu_for(seed)

    def compile(self, mod, graphs, gpu, path):
        (g,) = graphs
        with contextlib.ExitStack() as pins:
            for template in g.pinned:
                pins.enter_context(strategy.pin("*", template))
            return tcsched.compile(mod, gpu, path, cast="float16" if g.precision == "cast" else None)

    def misplaced(self, graphs, manifest, report):
        """The library's own calls are set against the report, and the report against what the graph was drawn as."""
        (g,) = graphs
        is_called = any(name in _CONTRACTIONS for call in manifest.calls for name in call.operators)
        results = {
            variable
            for launch in report["fallback"]
            for name, variable in zip(launch["operators"], launch["variables"], strict=True)
            if name in _CONTRACTIONS
        }
        # A declined attention's two matmuls have entries of their own.
        declined = [
            op for op in report["ops"] if op["implementation"] == "tvm" and not op["workload"].startswith("attention")
        ]
        if (count := max(int(is_called), len(results))) > len(declined):
            return f"the fallback computes {count} matmuls or convolutions, and the report lists {len(declined)}"
        if len(declined) > g.illegal or any(op["reason"] == MISSED for op in declined):
            reasons = " ".join(f"{op['workload']}: {op['reason']}" for op in declined)
            return f"{len(declined)} operators are declined, and {g.illegal} may be. {reasons}"
        return None


TENSOR_CORES = TensorCores()
