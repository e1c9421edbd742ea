"""`python3 pack.pyz`, and the text of its summary. It cannot count on any library being there, NumPy included."""

import argparse
import importlib.util
import io
import json
import signal
import sys
from pathlib import Path
from typing import Any

from tcsched._base.errors import Refused, TcschedError
from tcsched._base.text import counts_text, microseconds, printable, printable_lines

_NEEDED = {"numpy": "numpy", "cuda.bindings": "cuda-bindings"}
_TIMES = {
    "seconds": "tcsched",
    "eager_seconds": "eager",
    "eager_graph_seconds": "as a graph",
    "torch_compile_seconds": "torch.compile",
    "torch_compile_graph_seconds": "as a graph",
}


def main() -> int:
    parser = argparse.ArgumentParser(description="Check and time this pack's models and kernels on this GPU.")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write to, or resume in")
    parser.add_argument("--time", type=float, metavar="SECONDS", help="start no trial after this long")
    parser.add_argument("--only", choices=("models", "kernels"), help="leave the others out")
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    options = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may have no µ
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _require_libraries()
        from tcsched._search.pack.run import exit_status, run_pack
        from tcsched._search.tuner.progress import Lines

        summary = run_pack(Path(sys.argv[0]).absolute(), options.out, options.time, Lines(), only=options.only)
    except TcschedError as error:
        return _fail(str(error), 2 if isinstance(error, Refused) else 1, options.json)
    except KeyboardInterrupt:
        return _fail("interrupted. The records so far are written; run the same command to resume.", 130, options.json)
    print(json.dumps(summary, indent=2) if options.json else summary_text(summary))
    return exit_status(summary)


def summary_text(summary: dict[str, Any]) -> str:
    lines = _model_lines(summary["models"]) if summary["models"] else []
    lines += _kernel_lines(summary) if summary["workloads"] else summary["notes"]
    return "\n".join(map(printable, lines))


def _model_lines(rows: list[dict[str, Any]]) -> list[str]:
    lines = ["".join(f"{title:>14}" for title in ("check", "error", *_TIMES.values())) + "  model and inputs"]
    for row in rows:
        error = "-" if row["relative_error"] is None else f"{row['relative_error']:.1e}"
        cells = "".join(f"{cell:>14}" for cell in (row["status"], error, *(microseconds(row[key]) for key in _TIMES)))
        lines.append(f"{cells}  {row['model']} {row['inputs']}" + (f": {row['detail']}" if row["detail"] else ""))
    return [*lines, ""]


def _kernel_lines(summary: dict[str, Any]) -> list[str]:
    from tcsched._kernels.configs.complete import describe

    lines = [f"{'trials':>6}  {summary['origin']:>12}  {'vendor':>12}  workload, and its best config"]
    for row in summary["workloads"]:
        times = f"{microseconds(row['seconds']):>12}  {microseconds(row['vendor'] and row['vendor']['seconds']):>12}"
        lines.append(
            f"{row['trials']:>6}  {times}  {row['workload']}  {describe(row['config']) if row['config'] else '-'}"
        )
    untried = sum(row["untried"] for row in summary["workloads"])
    return [
        *lines,
        "",
        f"{summary['trials']} new records from the {summary['device']} in {summary['elapsed_seconds']} s. "
        f"Candidates not tried: {untried}. Failures: {counts_text(summary['failures'])}",
        *summary["notes"],
        f"Add them to your log with: tcsched log merge {summary['log']} -o YOUR_LOG",
    ]


def _require_libraries() -> None:
    for module, package in _NEEDED.items():
        if not (importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)):
            raise Refused(f"a pack needs {package}, which {sys.executable} lacks. Install it with pip.")


def _fail(message: str, status: int, as_json: bool) -> int:
    print(f"tcsched: {printable_lines(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "status": status}))
    return status
