"""A plot of each workload's best time against its trials."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

from tcsched._base.errors import Refused
from tcsched._base.files import atomic_write
from tcsched._base.text import printable
from tcsched._base.versions import install_command
from tcsched._search.log.audit import Series
from tcsched._search.log.record import ESTIMATED, MEASURED

_MOST_PANELS, _COLUMNS = 60, 3
_SUFFIXES = (".png", ".svg", ".pdf")


def best_so_far(series: Series) -> tuple[str, list[float]]:
    """The origin of the times, and the best after each trial. Estimates are never mixed with measurements."""
    origin = MEASURED if any(record.origin == MEASURED for record in series.records) else ESTIMATED
    trials = [record for record in series.records if record.origin == origin or record.seconds is None]
    return origin, list(itertools.accumulate((record.seconds or math.inf for record in trials), min))


def plot_progress(all_series: Sequence[Series], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise Refused(f"a plot needs matplotlib. Run: {install_command('plot')}") from None
    if path.suffix.lower() not in _SUFFIXES:
        raise Refused(f"the plot's name must end in {', '.join(_SUFFIXES)}, and {path.name} does not.")
    if not 1 <= len(all_series) <= _MOST_PANELS:
        raise Refused(f"a plot shows 1 to {_MOST_PANELS} workloads, not {len(all_series)}. Narrow it with --workload.")
    columns = min(_COLUMNS, len(all_series))
    rows = math.ceil(len(all_series) / columns)
    figure = Figure(figsize=(5 * columns, 3 * rows), layout="constrained")
    for index, series in enumerate(all_series, 1):
        origin, best = best_so_far(series)
        axes = figure.add_subplot(rows, columns, index)
        style = "-" if origin == MEASURED else "--"
        axes.step(range(1, len(best) + 1), [seconds * 1e6 for seconds in best], f".{style}", where="post")
        axes.set_title(f"{series.workload}\n{printable(series.gpu.name)}", fontsize=7, parse_math=False)
        axes.set(xlabel="trials", ylabel=f"best {origin} time (µs)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    with atomic_write(path) as temporary:
        figure.savefig(temporary)
