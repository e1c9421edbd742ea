"""Our definitions of operators. Any other is read from the PrimFunc that TVM defines it as."""

from tcsched._compiler.fallback.operators import (
    checks,
    contractions,
    elementwise,
    movement,
    packed,
    pooling,
    rows,
    scans,
    scatter,
    searching,
    sorting,
    statistics,
)
from tcsched._compiler.fallback.operators.call import Definer

_FAMILIES = (
    *(checks, elementwise, movement, statistics, pooling, contractions, packed),
    *(scans, searching, sorting, scatter, rows),
)
DEFINITIONS: dict[str, Definer] = {
    name: definer for family in _FAMILIES for name, definer in family.DEFINITIONS.items()
}
