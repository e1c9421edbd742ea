"""`tcsched bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tcsched._base.file_kinds import is_library
from tcsched._tools.cli import common
from tcsched._tools.cli.steps import shown_steps

if TYPE_CHECKING:
    from tcsched._tools.bench.compare import Change
    from tcsched._tools.bench.results import AnyResults

_MOST_WORKLOADS, _MOST_CHANGES = 10, 5  # of a model, without --verbose


@click.command("bench")
@common.targets_argument
@click.option("--gpu", help=f"{common.GPU_HELP} A compiled model knows its own.")
@common.log_option
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    type=common.FILE,
    help="A .json, .csv, .md or .html file. May be repeated.",
)
@click.option("--compare", "baseline", type=common.FILE, help="Earlier .json results. Exit 1 if a time has grown.")
@click.option("-v", "--verbose", is_flag=True, help="List every launch of a compiled model.")
@common.weights_option
@common.request_options
def command(
    outputs: tuple[Path, ...], baseline: Path | None, verbose: bool, weights: Path | None, as_json: bool, **options: Any
) -> int:
    """Check and time kernels, beside cuBLAS, cuDNN and PyTorch's SDPA.

    TARGET is a spec, a file of workloads, a model, an operator's name, or a suite such as resnet50, bert-base,
    llm-decode or attention. Without a GPU the times are estimates, and are marked as such.

    TARGET may also be a compiled model (model.so), for its latency, throughput and memory, and the time of each launch.
    """
    from tcsched._tools.bench import compare, files
    from tcsched._tools.bench.results import Results, load_results

    request = common.Request(**options)
    is_model = any(is_library(Path(target)) for target in request.targets)
    if is_model and len(request.targets) > 1:
        raise click.UsageError("a compiled model is benchmarked alone. Give it as the only TARGET.")
    if is_model and (request.log or request.cast or request.keep or request.state or request.cuda is not None):
        raise click.UsageError(
            "--log, --cast, --keep, --state and --cuda apply when compiling, and this model already is."
        )
    if is_model and len(request.profiles) + bool(request.shapes) > 1:
        raise click.UsageError("a compiled model is benchmarked at one size. Give one --profile, or --shape.")
    if is_model and request.weights_apart:
        raise click.UsageError("--weights-apart applies to a source model. Name a library's checkpoint with --weights.")
    if weights and not is_model:
        raise click.UsageError("--weights names a checkpoint for a compiled model, and no TARGET is one.")
    if not is_model and request.gpu is None:
        raise click.MissingParameter(param_hint="'--gpu'", param_type="option")
    sources = (*request.targets, request.log or "", weights or "")
    for path in outputs:
        files.require_writable(path)
        if any(path.resolve() == Path(source).resolve() for source in sources):
            raise click.UsageError(f"-o {path} would overwrite an input. Choose another name.")
    old = load_results(baseline) if baseline else None
    results = _of_model(request, weights, old) if is_model else _of_workloads(request, old)
    changes = compare.compare(old, results) if old else []
    regressions = compare.count_regressions(results, changes)

    if not as_json:
        _print(results, changes, verbose)
        if old:
            common.echo(f"Regressions beyond the noise: {regressions}.")
    for path in outputs:
        files.write(path, results, changes)
    if as_json:
        common.print_json(files.document(results, changes))
    return int(bool(regressions) or (isinstance(results, Results) and not results.passed))


def _of_model(request: common.Request, weights: Path | None, old: "AnyResults | None") -> "AnyResults":
    with shown_steps("loading TVM"):
        from tcsched._compiler.frontend.profiles import shapes_in
        from tcsched._tools.bench.compare import require_comparable
        from tcsched._tools.bench.model.run import ModelBenchmark

        shapes = shapes_in(request.profiles[0]) if request.profiles else request.shapes
        benchmark = ModelBenchmark(Path(request.targets[0]), request.gpu, shapes, weights)
        if old:
            require_comparable(old, benchmark.header)
        return benchmark.run()


def _of_workloads(request: common.Request, old: "AnyResults | None") -> "AnyResults":
    from tcsched._tools.bench.compare import require_comparable
    from tcsched._tools.bench.run import Benchmark

    counts = request.counts()
    benchmark = Benchmark(counts, request.hardware, request.log, request.cuda)
    if old:
        require_comparable(old, benchmark.header, map(str, counts))
    return benchmark.run(common.tracker("Benchmarking"))


def _print(results: "AnyResults", changes: "Sequence[Change]", verbose: bool) -> None:
    from tcsched._tools.bench import compare, tables
    from tcsched._tools.bench.results import Results

    lines = tables.summary(results)
    if isinstance(results, Results):
        shown = tables.narrow_tables(results)
    elif verbose:
        shown = [tables.results_table(results)]
    else:
        shown = [tables.slowest_table(results, _MOST_WORKLOADS, common.terminal_width())]
        moved = (each for each in changes[1:] if each.verdict != compare.SAME)
        by_size = sorted(moved, key=lambda each: -abs((each.new_seconds or 0) - (each.old_seconds or 0)))
        changes = [*changes[:1], *by_size[:_MOST_CHANGES]]
        lines.append("--verbose and -o list every launch, with all of its layers.")
    for table in shown + ([tables.changes_table(results, changes)] if changes else []):
        common.print_table(table.columns, table.rows)
        common.echo()
    common.echo("\n".join(lines))
