"""`tcsched explain`."""

from collections.abc import Iterator
from typing import Any

import click

from tcsched._base.text import microseconds, percent, printable
from tcsched._tools.cli import common


@click.command("explain")
@common.targets_argument
@common.gpu_option
@common.log_option
@click.option("--source", is_flag=True, help="Also print each kernel's CUDA.")
@common.request_options
def command(source: bool, as_json: bool, **options: Any) -> int:
    """Show which kernel is used for each workload, and why.

    TARGET is a spec, a suite's name, a file of workloads or a model. A model's operator that does not reach the tensor
    cores is listed with the reason.
    """
    from tcsched._tools.explain import explain

    report = explain(source=source, **options)
    if as_json:
        common.print_json(report)
        return 0
    for op in report["ops"]:
        common.echo(printable(op["workload"]) + (f"  ({op['count']} times)" if op["count"] > 1 else ""))
        for label, text in _kernel_lines(op) if "config" in op else [("declined", op["reason"])]:
            common.echo(f"  {label:<13} {text}")
        common.echo(f"\n{op['source']}" if "source" in op else "")
    share = percent(report["tensor_core_share"])
    common.echo(f"On {report['gpu']} ({report['arch']}), {share} of the multiply-accumulates run on tensor cores.")
    return 0


def _kernel_lines(op: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from tcsched._kernels.configs.complete import describe

    own_name = op["implementation"] != op["config"]["template"]
    yield "chosen", (f"{op['implementation']}: " if own_name else "") + describe(op["config"])
    yield "origin", f"{op['origin']}: {op['reason']}"
    if op["seconds"] is not None:
        yield "time", f"{microseconds(op['seconds'])}, {op['origin']}"
    for index, other in enumerate(op["passed_over"]):
        yield "" if index else "not chosen", f"{other['name']}: {other['reason']}"
    yield "notes", ", ".join(op["notes"])
    split = f", then a split-K reduction of {op['workspace_bytes']:,} bytes" if op["launches"] > 1 else ""
    yield "blocks", f"{op['blocks']:,} of {op['threads']} threads, {op['waves']:.2f} waves{split}"
    yield "registers", f"{op['registers']} a thread, {op['spill_bytes']} bytes spilled"
    yield "shared memory", f"{op['shared_bytes']:,} bytes a block"
    yield "occupancy", f"{op['occupancy']:.0%}: an SM holds {op['blocks_per_sm']}, limited by {op['limited_by']}"
    yield "padding waste", f"{op['padding_waste']:.1%} of the multiply-accumulates"
    for warning in op["warnings"]:
        yield "warning", warning
