"""`tcsched verify`."""

from typing import Any

import click

from tcsched._tools.cli import common


@click.command("verify")
@common.targets_argument
@common.gpu_option
@common.log_option
@click.option(
    "--device",
    type=click.Choice(["gpu", "emulator"]),
    help="Where to run.  [default: the GPU if it can run the kernels, else the emulator]",
)
@common.request_options
def command(device: str | None, as_json: bool, **options: Any) -> int:
    """Check kernels against NumPy.

    TARGET is a spec, a suite's name, a file of workloads or a model. Each kernel that a build would use runs on small
    integers, which must match exactly, and on random values. A large one is sampled, and the result says so.
    """
    from tcsched._kernels.configs.complete import describe
    from tcsched._tools.inspect.verify import verify

    request, track = common.Request(**options), common.tracker("Checking")
    report = verify(list(request.counts()), request.hardware, request.log, device, track, request.cuda)
    if as_json:
        common.print_json(report)
    else:
        ops = report["ops"]
        rows = ((op["workload"], describe(op["config"]), op["origin"], op["result"]) for op in ops)
        common.print_table(("workload", "config", "origin", "check"), rows)
        passed = sum(op["passed"] for op in ops)
        common.echo(f"{passed} of {len(ops)} passed for {request.hardware}. They ran on {report['device_note']}")
    return 0 if report["passed"] else 1
