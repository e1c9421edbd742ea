"""What `tcsched compile` prints: a summary that fits a terminal, and with --verbose the tables behind it."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tcsched._base.text import memory_text, number_of, percent, printable
from tcsched._tools.cli.common import echo, print_table, terminal_width

_MOST_ITEMS = 4  # of a list, without --verbose
_LABEL_WIDTH = 14
_MISMATCHES = {"shape": "shape", "nans": "NaNs", "infinities": "infinities"}
_CLEARLY_SLOWER = 1.1  # the float16 estimate is rough


def print_summary(report: dict[str, Any], tune_command: str, verbose: bool) -> None:
    reasons = list(dict.fromkeys(op["reason"] for op in report["ops"] if not op["config"]))
    if verbose:
        _print_tables(report, reasons)
    lists = {
        "Inputs": _tensors(report["inputs"], verbose),
        "Outputs": _tensors(report["outputs"], verbose),
        "State": _tensors(report["state"], verbose) if report["state"] else [],
        "Writes into": _few([printable(name) for name in report["written_inputs"]], verbose),
        "Profiles": _few([_profile(report, number) for number in range(len(report["profiles"]))], verbose),
        "Launches": [_launches(report)],
        "Branches": _branches(report["branches"], verbose),
        "Memory": [memory_text(report["memory"])],
        "Tensor cores": list(_tensor_cores(report)),
        "Kept": _few([printable(name) for name in report["kept"]], verbose),
        "Fell back": _fell_back(report["ops"], reasons, verbose),
        "int8": list(_int8(report["int8"], report["cast"])) if report["int8"] else [],
        "Check": _check(report["check"], verbose) if report["check"] else [],
    }
    width = max(terminal_width(), 4 * _LABEL_WIDTH) - _LABEL_WIDTH
    for label, items in lists.items():
        lines = (line for item in items for line in textwrap.wrap(item, width, break_long_words=False))
        for number, line in enumerate(lines):
            echo(f"{'' if number else label:<{_LABEL_WIDTH}}{line}")
    echo()
    if report["output"] and (untuned := report["log"]["misses"]):
        subject, pronoun = ("kernel is", "it") if untuned == 1 else ("kernels are", "them")
        echo(f"{untuned} {subject} untuned. Run `{tune_command}` on the GPU to tune {pronoun}.")
    if path := report["output"]:
        bench = shlex.join(["tcsched", "bench", f"./{path}" if path.startswith("-") else path])
        if weights := report["weights"]:
            path, bench = f"{path} and {weights}", f"{bench} {shlex.quote(f'--weights={weights}')}"
        echo(f"Wrote {path}, for {report['gpu']} on {report['host']}. Next, run `{bench}` to time it.")


def _few(items: Sequence[str], verbose: bool) -> list[str]:
    if verbose or len(items) <= _MOST_ITEMS:
        return list(items)
    return [*items[: _MOST_ITEMS - 1], f"and {len(items) - _MOST_ITEMS + 1} more, which --verbose lists"]


def _tensors(tensors: list[dict[str, Any]], verbose: bool) -> list[str]:
    from tcsched._runtime.model.manifest import TensorInfo

    return _few([printable(str(TensorInfo(**each))) for each in tensors], verbose) or ["none"]


def _sizes(sizes: dict[str, int]) -> str:
    return printable(", ".join(f"{axis} = {size}" for axis, size in sizes.items()))


def _profile(report: dict[str, Any], number: int) -> str:
    logs = Counter({op["workload"]: op["log"] for op in report["ops"] if number in op["profiles"]}.values())
    origins = f"{logs['user']} from your log, {logs['shipped']} from the shipped logs and {logs[None]} untuned"
    return f"({number}) {_sizes(report['profiles'][number]) or 'no dynamic axis'}: of its configs, {origins}"


def _launches(report: dict[str, Any]) -> str:
    sizes = _sizes(report["typical_sizes"])
    return f"{report['launches']:,}, with {report['fallback_launches']:,} in the fallback" + (sizes and f", at {sizes}")


def _branches(branches: list[dict[str, Any]], verbose: bool) -> list[str]:
    counts = Counter(branch["decided_by"] for branch in branches)
    meanings = {"sizes": "sizes", "inputs": "an input's value", "data": "data, so the model has no CUDA graph"}
    kinds = [f"{counts[key]} chosen by {meaning}" for key, meaning in meanings.items() if counts[key]]
    errors = dict.fromkeys(error for branch in branches for error in branch["errors"])
    return kinds + _few([printable(f"a call fails if {error}") for error in errors], verbose)


def _tensor_cores(report: dict[str, Any]) -> Iterator[str]:
    if not report["ops"]:
        yield "the model has no matmul and no convolution"
        return
    yield f"{percent(report['tensor_core_share'])} of the multiply-accumulates"
    if report["cast"]:
        yield f"--cast {report['cast']} narrowed the operands of {report['narrowed']} GEMMs"
    if kernels := report["kernels"]:
        hits = f"{report['log']['hits']} from your log and {report['log']['shipped_hits']} from the shipped logs"
        yield f"{number_of(kernels, 'kernel')}, with {hits}"
    if kernels <= _MOST_ITEMS:
        yield from dict.fromkeys(op["workload"] for op in report["ops"] if op["config"])


def _int8(int8: dict[str, Any], cast: str | None) -> Iterator[str]:
    seconds, in_float16 = int8["seconds"], int8["float16_seconds"]
    estimate, is_slower = f"estimated at {seconds * 1e3:.3g} ms", in_float16 and seconds > _CLEARLY_SLOWER * in_float16
    yield (
        f"{estimate}, slower than float16, which would take about {in_float16 * 1e3:.2g} ms" if is_slower else estimate
    )
    if count := int8["quantized_attentions"]:
        yield f"the model's quantization keeps {number_of(count, 'attention')} from fusing"
    if count := int8["float32_attentions"]:
        yield f"{number_of(count, 'attention')} in float32 cannot fuse" + ": compile with --cast float16" * (not cast)
    if is_slower and int8["is_dynamic"]:
        yield "dynamic quantization finds each activation's range in every call: calibrate the model instead"
    if int8["quantized_attentions"] or (is_slower and not int8["float32_attentions"]):
        yield "quantize only the operands of matmuls that have weights, as tutorials/calibrate_int8.py does"


def _fell_back(ops: list[dict[str, Any]], reasons: list[str], verbose: bool) -> list[str]:
    items = []
    for number, reason in enumerate(reasons, start=1):
        kinds = Counter(op["workload"].partition(":")[0] for op in ops if not op["config"] and op["reason"] == reason)
        listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        items.append(printable(f"{f'({number}) ' * verbose}{listed}: {reason}"))
    return _few(items, verbose) or ["no matmul or convolution"] * bool(ops)


def _check(check: dict[str, Any], verbose: bool) -> list[str]:
    """The worst outputs come first. Where ties explain a difference, the figures are those without it."""
    compared = check["ties"] or check["ranks"] or check

    def line(output: dict[str, Any]) -> str:
        verdict = f"{output['name']!r} {'agrees' if output['ok'] else 'DISAGREES'} with {check['reference']}"
        if output["cosine"] is None:
            return f"{verdict} on the {check['device']}, in its {_MISMATCHES[output['mismatch']]}"
        figures = f"relative error {output['relative_error']:.1e}, allowed {compared['tolerance']:.0e}"
        return f"{verdict} on the {check['device']} ({figures}; cosine {output['cosine']:.6f})"

    outputs = sorted(compared["outputs"], key=lambda output: (output["ok"], -(output["relative_error"] or 0)))
    notes = [explain(check) for key, explain in (("ties", _ties), ("ranks", _ranks)) if check[key]]
    return _few(list(map(line, outputs)), verbose) + notes


def _ranks(check: dict[str, Any]) -> str:
    worst = max(check["ranks"]["scores"], key=lambda each: each["relative_error"])
    return printable(
        f"For this, {check['reference']} went on from the library's scores, which agree with its own to "
        f"{worst['relative_error']:.1e}, in {worst['name']!r}. On its own it ranks some close ones differently."
    )


def _ties(check: dict[str, Any]) -> str:
    ties, error = check["ties"], max(output["relative_error"] or 0 for output in check["outputs"])
    return printable(
        f"For this, {check['reference']} went on from the library's {ties['values']:,} quantized values. It would "
        f"round {ties['differing']:,} of them one step away, first in {ties['first']!r}. Later layers amplify such a "
        f"step, so on its own it differs by {error:.1e}."
    )


def _print_tables(report: dict[str, Any], reasons: list[str]) -> None:
    from tcsched._kernels.configs.complete import describe

    def row(op: dict[str, Any]) -> tuple[str, ...]:
        origin = op["origin"] + f" ({op['log']} log)" * bool(op["log"]) if op["config"] else ""
        config = describe(op["config"]) if op["config"] else f"reason ({reasons.index(op['reason']) + 1})"
        profiles = [", ".join(map(str, op["profiles"]))] * bool(report["profiles"])
        return op["workload"], *profiles, op["implementation"], origin, config

    workloads, profiles_column = Counter(map(row, report["ops"])), ["profiles"] * bool(report["profiles"])
    launches = Counter(
        (", ".join(dict.fromkeys(each["operators"])), each["schedule"], f"{each['least_bytes']:,}")
        for each in report["fallback"]
    )
    for columns, rows in (
        (("workload", "count", *profiles_column, "implementation", "origin", "config, or why not"), workloads),
        (("fallback launch", "count", "schedule", "bytes"), launches),
    ):
        if rows:
            print_table(columns, ((first, count, *rest) for (first, *rest), count in rows.items()))
            echo()
