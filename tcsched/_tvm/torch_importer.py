"""TVM's importer for torch.export programs, driven one node at a time."""

from typing import Any

from torch import fx
from tvm import tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tcsched._tvm.aliases import PrimExpr


class StockImporter(ExportedProgramImporter):
    """`convert_map` has a converter for each operator's name. It reads `env`, and emits into `block_builder`."""

    def retrieve_kwargs(self, node: fx.Node) -> dict[str, Any]:
        return self._retrieve_args(node.kwargs)

    def symbolic_extent(self, expression: Any, variables: dict[str, PrimExpr]) -> PrimExpr:
        """A SymPy expression for a size, in `variables`, which gains those that it lacks."""
        name, derived = self._process_derived_symbol(expression, variables)
        return variables.setdefault(name, tirx.Var(name, "int64")) if derived is None else derived
