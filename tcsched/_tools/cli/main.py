"""The `tcsched` command. Each subcommand lives in its own module, which imports heavy things only when it runs."""

import errno
import importlib
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import click

from tcsched._base.errors import Refused, TcschedError, TcschedWarning, unknown
from tcsched._base.file_kinds import is_pytorch_program
from tcsched._base.version import VERSION
from tcsched._tools.cli.common import echo
from tcsched._tools.cli.signals import interrupting
from tcsched._tvm.without_pytorch import hide_pytorch

# Each is a module of this package that defines `command`.
_COMMANDS = (
    "compile",
    "run",
    "tune",
    "verify",
    "explain",
    "bench",
    "export",
    "cpp",
    "pack",
    "measure",
    "log",
    "doctor",
)

EXIT_FAILED, EXIT_REFUSED = 1, 2
_EXIT_BY_SIGNAL = 128  # and its number, as a shell reports it


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"tcsched._tools.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(unknown("command", args[0], _COMMANDS))
        return super().resolve_command(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="tcsched")
def cli() -> None:
    """Put float16 and int8 matmuls, convolutions and attention on NVIDIA tensor cores.

    Exit status: 0 done, 1 a check or a run failed, 2 the input was refused.
    """


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        _prepare_process(args)
    with interrupting() as signals:
        try:
            return _run(args)
        except click.ClickException as error:
            error.show()
            return _fail(error.format_message(), error.exit_code, args)
        except (click.Abort, KeyboardInterrupt):
            message, status = "interrupted", _EXIT_BY_SIGNAL + (signals[0] if signals else signal.SIGINT)
        except MemoryError:
            message, status = "there is not enough memory. Any earlier output file is as it was.", EXIT_FAILED
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            message, status = f"cannot write {error.filename or 'the output'}: {error.strerror}.", EXIT_FAILED
        except (TcschedError, RuntimeError) as error:  # the second is what TVM makes of an error that it does not know
            if signals:
                message, status = "interrupted", _EXIT_BY_SIGNAL + signals[0]
            elif isinstance(error, TcschedError):
                message, status = str(error), EXIT_REFUSED if isinstance(error, Refused) else EXIT_FAILED
            else:
                raise
    echo(f"tcsched: {message}", err=True)
    return _fail(message, status, args)


def _prepare_process(args: Sequence[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may have no µ or ×, or no letter of a model's names
    if not _may_need_pytorch(args):
        hide_pytorch()


def _may_need_pytorch(args: Sequence[str]) -> bool:
    """For the vendor's times, to report on it, or to read a model."""
    files = (Path(arg) for arg in args if not arg.endswith(".npz"))
    return bool({"bench", "measure", "doctor"} & set(args)) or any(map(is_pytorch_program, files))


def _run(args: list[str]) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("default", TcschedWarning)
        warnings.showwarning = lambda message, *_: echo(f"tcsched: warning: {message}", err=True)
        return cli.main(args, prog_name="tcsched", standalone_mode=False) or 0


def _fail(message: str, status: int, args: Sequence[str]) -> int:
    try:
        if "--json" in args:
            echo(json.dumps({"error": message, "status": status}))
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and change the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return status
