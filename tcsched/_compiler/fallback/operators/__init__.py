"""Our definitions of operators. Any other is read from the PrimFunc that TVM defines it as."""

from tcsched._compiler.fallback.operators import (
    checks,
    contractions,
    elementwise,
    movement,
    pooling,
    rows,
    scans,
    scatter,
    searching,
    sorting,
    statistics,
)
from tcsched._compiler.fallback.operators.call import Definer

DEFINITIONS: dict[str, Definer] = {
    name: definer
    for family in (
        checks,
        elementwise,
        movement,
        statistics,
        pooling,
        contractions,
        scans,
        searching,
        sorting,
        scatter,
        rows,
    )
    for name, definer in family.DEFINITIONS.items()
}
