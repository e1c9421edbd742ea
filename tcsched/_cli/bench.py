"""`tcsched bench`."""

from pathlib import Path

import click

from tcsched._cli import common

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("bench")
@common.targets_argument
@common.gpu_option
@common.log_option
@click.option(
    "-o", "--output", "outputs", multiple=True, type=_FILE, help="A .json, .csv, .md or .html file. May be repeated."
)
@click.option("--compare", "baseline", type=_FILE, help="Earlier .json results. Exit 1 if a workload is now slower.")
@common.shape_option
@common.cast_option
@common.json_option
def command(
    targets: tuple[str, ...],
    gpu: str,
    log: Path | None,
    outputs: tuple[Path, ...],
    baseline: Path | None,
    shapes: tuple[str, ...],
    cast: str | None,
    as_json: bool,
) -> int:
    """Check and time kernels, beside cuBLAS, cuDNN and PyTorch's SDPA.

    TARGET is a spec, a file of workloads, a model, an operator's name, or a suite: resnet50, resnet50-batch32, bert,
    llm-decode, llm-prefill or squares. Without a GPU the times are estimates, and are marked as such.
    """
    from tcsched._bench import compare, files, tables
    from tcsched._bench.results import load_results
    from tcsched._bench.run import Benchmark
    from tcsched._gpus import resolve_gpu
    from tcsched._targets import workloads_of

    target = resolve_gpu(gpu)
    for path in outputs:
        files.require_writable(path)
        if any(path.resolve() == Path(source).resolve() for source in (*targets, log or "")):
            raise click.UsageError(f"-o {path} would overwrite an input. Choose another name.")
    old = load_results(baseline) if baseline else None
    counted = workloads_of(targets, target, shapes, cast)
    benchmark = Benchmark(counted, target, log)
    if old:
        compare.require_comparable(old, benchmark.header, (str(workload) for workload, _ in counted))
    results = benchmark.run(common.tracker("Benchmarking"))
    changes = compare.compare(old, results) if old else []
    regressions = sum(change.is_regression for change in changes)

    if not as_json:
        for table in tables.narrow_tables(results) + ([tables.changes_table(results, changes)] if old else []):
            common.print_table(table.columns, table.rows)
            click.echo()
        verdict = [f"Regressions beyond the noise: {regressions}."] if old else []
        click.echo("\n".join(tables.summary(results) + verdict))
    for path in outputs:
        files.write(path, results, changes)
    if as_json:
        common.print_json(files.document(results, changes))
    return 0 if results.passed and not regressions else 1
