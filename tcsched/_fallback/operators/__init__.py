"""Our definitions of Relax operators. Any other operator is read from the PrimFunc that TVM defines it as."""

from tcsched._fallback.operators import (
    contractions,
    elementwise,
    movement,
    pooling,
    scans,
    scatter,
    sorting,
    statistics,
)
from tcsched._fallback.operators.call import Definer

DEFINITIONS: dict[str, Definer] = {
    name: definer
    for family in (elementwise, movement, statistics, pooling, contractions, scans, sorting, scatter)
    for name, definer in family.DEFINITIONS.items()
}
