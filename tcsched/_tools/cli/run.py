"""`tcsched run`."""

from pathlib import Path

import click

from tcsched._tools.cli.common import echo, json_option, print_json, print_table, weights_option

_FILE = click.Path(path_type=Path)


@click.command("run")
@click.argument("model", type=_FILE)
@click.option("--inputs", type=_FILE, required=True, help="An .npz file with an array for each input, by its name.")
@click.option("--outputs", type=_FILE, required=True, help="The .npz file to write.")
@click.option("--device", type=click.Choice(["gpu", "emulator"]), default="gpu", show_default=True)
@weights_option
@json_option
def command(model: Path, inputs: Path, outputs: Path, device: str, weights: Path | None, as_json: bool) -> int:
    """Run a compiled MODEL once."""
    from tcsched._base.files import atomic_write
    from tcsched._runtime.model.checkpoint import checkpoint_files
    from tcsched._runtime.model.npz import read_tensors, write_tensors
    from tcsched._runtime.model.run import run_model

    with atomic_write(outputs, model, inputs, weights, *(checkpoint_files(weights) if weights else ())) as temporary:
        run = run_model(model, read_tensors(inputs), device, weights)
        write_tensors(temporary, run.outputs)
    described = [{"name": name, "dtype": str(a.dtype), "shape": list(a.shape)} for name, a in run.outputs.items()]
    launches = None if run.launches is None else sum(run.launches.values())
    if as_json:
        print_json({"device": device, "file": str(outputs), "outputs": described, "launches": launches})
    else:
        print_table(("output", "dtype", "shape"), (list(output.values()) for output in described))
        echo(f"\nRan on the {device}" + (f", in {launches} launches" if launches else "") + f". Wrote {outputs}.")
    return 0
