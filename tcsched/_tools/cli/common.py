"""Options and printing that the commands share. A command returns its exit status, or raises a TcschedError."""

import functools
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tcsched._base.text import printable, printable_lines

if TYPE_CHECKING:
    from tcsched._cuda.gpus import Gpu
    from tcsched._tools.targets import ModelOptions
    from tcsched._workloads.records import Workload

_MOST_ROWS_FOLDED = 1000  # Rich lays out about this many in a second
GPU_HELP = "A name (a100), an arch (sm_86), a TVM tag, or 'local' for this machine's GPU."
FILE = click.Path(dir_okay=False, path_type=Path)

targets_argument = click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
gpu_option = click.option("--gpu", required=True, help=GPU_HELP)
log_option = click.option("--log", type=FILE, help="A tuning log, read before the shipped ones.")
cuda_option = click.option(
    "--cuda",
    type=int,
    metavar="12|13",
    help="The CUDA version to build kernels with; 12 serves drivers before 580.  [default: as the driver needs]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
shape_option = click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1x128", help="The shape of a model's input. May be repeated."
)
profile_option = click.option(
    "--profile",
    "profiles",
    multiple=True,
    metavar="NAME=32x128",
    help="Sizes of a dynamic model's inputs that matter; several inputs are joined by commas. May be repeated.",
)
cast_option = click.option(
    "--cast",
    type=click.Choice(["float16", "fp16"], case_sensitive=False),
    callback=lambda _context, _option, given: given and "float16",
    help="Narrow the operands of a model's float32 matmuls and convs.",
)
keep_option = click.option(
    "--keep",
    multiple=True,
    metavar="PATTERN",
    help="Layers that --cast leaves in float32: ONNX nodes or PyTorch modules, with * for any text. May be repeated.",
)
state_option = click.option(
    "--state",
    multiple=True,
    metavar="IN=OUT",
    help="An ONNX model's input and output that are one buffer, which the loaded model keeps. * matches any text.",
)
weights_apart_option = click.option(
    "--weights-apart", is_flag=True, help="Take the workloads that a model has when it is compiled with --weights."
)
weights_option = click.option(
    "--weights", type=FILE, help="A safetensors file, or its shards' index, for a library whose weights are apart."
)


def request_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Those that every command for kernels has, after its own."""
    command = state_option(weights_apart_option(cuda_option(json_option(command))))
    return shape_option(profile_option(cast_option(keep_option(command))))


@dataclass(frozen=True)
class Request:
    """A command's targets, and the options that choose their kernels."""

    targets: tuple[str, ...]
    gpu: str | None
    log: Path | None
    shapes: tuple[str, ...]
    profiles: tuple[str, ...]
    cast: str | None
    keep: tuple[str, ...]
    cuda: int | None
    weights_apart: bool = False
    state: tuple[str, ...] = ()

    @functools.cached_property
    def hardware(self) -> "Gpu":
        from tcsched._search.log.audit import gpu_for_log

        return gpu_for_log(self.gpu, self.log)

    @property
    def model_options(self) -> "ModelOptions":
        from tcsched._tools.targets import ModelOptions

        return ModelOptions(self.shapes, self.profiles, self.cast, self.keep, self.weights_apart, self.state)

    def counts(self) -> "dict[Workload, int]":
        """How often each workload occurs."""
        from tcsched._tools.targets import workloads_of

        return dict(workloads_of(self.targets, self.hardware, self.model_options))


def tracker(doing: str) -> Callable[[Sequence[Any]], Iterable[Any]]:
    """Iterates with a progress bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return lambda items: track(items, doing, console=console, transient=True, disable=not console.is_terminal)


def terminal_width() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def echo(text: str = "", *, err: bool = False) -> None:
    """Names come from models, logs and results, so nothing that is printed may command the terminal."""
    click.echo(printable_lines(text), err=err)


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells stay text, and are never cut: in a pipe the table takes the width that it needs."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = [[printable(str(cell).replace("\n", " ")) for cell in row] for row in rows]
    if len(rows) > _MOST_ROWS_FOLDED:
        _print_long_table(columns, rows)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)


def _print_long_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[" ".join(cell.split()) for cell in row] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *lines = ("   ".join(map(str.ljust, row, widths)) for row in cells)
    click.echo("\n".join(line.rstrip() for line in (header, "-" * len(header), *lines)))
