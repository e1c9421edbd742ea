"""The words for a check that failed, and for one that passed narrowly."""

import shlex
from typing import Any

import msgspec

from tcsched._base.errors import Failed
from tcsched._base.text import number_of
from tcsched._compiler.transform.cast_exemptions import FLOAT16_MAX
from tcsched._runtime.model.agreement import Agreement, infinities_text, nans_text

_CAUSES = {
    "overflow": f"Its values reach {{reaches:.3g}}, and float16 ends at {FLOAT16_MAX:g}.",
    "underflow": "Its values reach only {reaches:.3g}, and float16 loses digits below 6.1e-05.",
    "input overflow": f"It reads an input that reaches {{reaches:.3g}}, and float16 ends at {FLOAT16_MAX:g}.",
    "rounding": "Rounding its operands to float16 spoils the result.",
    "model overflow": (
        f"It overflows in the model's own float16, which ends at {FLOAT16_MAX:g}. Rescale the layer, or export the "
        "model in float32 and compile that with --cast float16 --check."
    ),
    "unknown": "Its inputs agree, so either the layer is sensitive to rounding or tcsched computes it wrongly.",
}


class Disagreement(Failed):
    """The check failed, so nothing was written."""

    def __init__(self, report: dict[str, Any], keep: list[str]) -> None:
        added = keep_of(report["check"])
        super().__init__(failure_text(report["check"], f"keep={[*keep, *added]!r}" if added else 'dump="dump"'))
        self.report = report


def keep_of(check: dict[str, Any]) -> list[str]:
    """The patterns with which the check has passed, if any were found."""
    return check["fault"]["keep"] if check["fault"] else []


def failure_text(check: dict[str, Any], next_step: str) -> str:
    """`next_step` adds the patterns of `keep_of`, or if there are none asks for a dump."""
    wrong = next(output for output in check["outputs"] if not output["ok"])
    reference, fault, keep = check["reference"], check["fault"], keep_of(check)
    how = _agreement(wrong).how_it_differs()
    lines = [f"the output {wrong['name']!r} disagrees with {reference}: {how}. Nothing was written."]
    if fault:
        cause = _CAUSES[fault["cause"]].format(reaches=fault["reaches"])
        lines.append(f"The first layer at fault is {fault['layer']!r}. {cause}")
        first = fault["first_difference"]
        lines += [f"  {_figures(fault['result'], reference)}"] if fault["result"] else []
        if not fault["result"] or (fault["result"]["ok"] and first["name"] != fault["layer"]):
            lines.append(f"  The difference first shows in {_figures(first, reference)}")
    elif check["undiagnosed"]:
        lines.append(f"The layers could not be compared: {check['undiagnosed']}")
    if not keep:
        lines.append("To see the module after each stage of passes, and each kernel's CUDA:")
    else:
        kept = "every layer" if keep == ["*"] else number_of(len(keep), "more layer")
        lines += ["--dump writes each kernel's CUDA."] * (fault["cause"] == "unknown")
        lines.append(f"With {kept} left in float32, the check passes:")
    return "\n".join([*lines, f"  {next_step}"])


def warning_text(check: dict[str, Any]) -> str | None:
    """Of a check that passed."""
    if not (entries := check["near_limit"]):
        return check["undiagnosed"] and f"the narrowed values could not be measured: {check['undiagnosed']}"
    first, *others = entries
    what = f"the input {first['input']!r}" if first["layer"] is None else f"the result of {first['layer']!r}"
    patterns = dict.fromkeys(pattern for entry in entries for pattern in entry["keep"])
    more = f" The report lists {number_of(len(others), 'more value')} near it." if others else ""
    return (
        f"{what} reaches {first['largest']:.3g} and is narrowed to float16, which ends at {FLOAT16_MAX:g}.{more} "
        f"If other inputs may overflow it, add {shlex.join(word for each in patterns for word in ('--keep', each))}"
    )


def _agreement(entry: dict[str, Any]) -> Agreement:
    return msgspec.convert(entry, Agreement)


def _figures(entry: dict[str, Any], reference: str) -> str:
    agreement = _agreement(entry)
    found, wanted = agreement.found, agreement.wanted
    if agreement.mismatch == "shape":
        return f"{agreement.name!r}: {agreement.how_it_differs()}"
    error = "no finite value"
    if agreement.finite_error is not None:
        error = f"relative error {agreement.finite_error:.2g}{' where finite' * (agreement.relative_error is None)}"
    return (
        f"{agreement.name!r}: {error}, {nans_text(found.nans)}, {infinities_text(found.infinities)}, "
        f"largest value {found.largest:.3g} ({wanted.largest:.3g} in {reference})"
    )
