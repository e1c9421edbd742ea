"""The results as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from tcsched._base.text import printable_lines
from tcsched._search.log.record import MEASURED
from tcsched._tools.bench.compare import FAILED, SLOWER, Change
from tcsched._tools.bench.plot import add, add_plot
from tcsched._tools.bench.results import AnyResults, Results
from tcsched._tools.bench.tables import TEXT_COLUMNS, Table, changes_table, results_table, summary, title

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5b6575; --rule: #dde1e8; --paper: #fff;
        --ours: #1665c1; --theirs: #c25e00; --bad: #c01c28; --tint: #fff5d6 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ef; --faint: #a0a9b8; --rule: #343b48; --paper: #14181f;
          --ours: #6db3ff; --theirs: #ffab5e; --bad: #ff8089; --tint: #3a3214 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 90rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
p { margin: .4rem 0; max-width: 56rem; overflow-wrap: anywhere }
.warning { background: var(--tint); padding: .6rem .9rem; border-radius: 6px; box-sizing: border-box }
.faint { color: var(--faint); font-size: 13px }
.scroll { overflow-x: auto }
svg { width: 100%; min-width: 36rem; max-width: 56rem; display: block }
svg text { fill: var(--faint); font-size: 13px } svg .number { fill: var(--ink); font-size: 11px }
.middle { text-anchor: middle } .end { text-anchor: end }
.grid { stroke: var(--rule) } .roof { fill: none; stroke: var(--ink); stroke-width: 1.5 }
.measured { fill: var(--ours) } .vendor { fill: var(--theirs) }
.estimated { fill: transparent; stroke: var(--ours); stroke-width: 1.8 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .5rem; border-bottom: 1px solid var(--rule); text-align: right }
th { vertical-align: bottom } td { white-space: nowrap; vertical-align: top }
.text { text-align: left } .bad { color: var(--bad); font-weight: 600 } tr:target { background: var(--tint) }
td.config { white-space: normal; min-width: 7rem }
td.layers { overflow-wrap: anywhere }
td.workload, td.layers { white-space: normal; min-width: 16rem; font-family: ui-monospace, monospace; font-size: 12px }
"""


def as_html(results: AnyResults, changes: Sequence[Change]) -> str:
    page = Element("html", lang="en")
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", title(results))
    add(head, "style", _STYLE)

    add(body, "h1", title(results))
    note, *lines = summary(results)
    add(body, "p", note, None if results.timing == MEASURED else "warning")
    for line in lines:
        add(body, "p", line)
    if any(row.peak_tflops for row in results.ops):
        _add_roofline(body, results)
    add(body, "h2", "Workloads" if isinstance(results, Results) else "Launches")
    _add_table(body, results_table(results), "row")
    if changes:
        add(body, "h2", "Against the earlier results")
        _add_table(body, changes_table(results, changes), "change")
    versions = (f"{name} {version}" for name, version in results.versions.items())
    add(body, "p", ", ".join([results.date, *versions]), "faint")
    return "<!DOCTYPE html>\n" + printable_lines(tostring(page, encoding="unicode", method="html")) + "\n"


def _add_roofline(body: Element, results: AnyResults) -> None:
    add(body, "h2", "Roofline")
    add_plot(add(body, "div", kind="scroll"), results)
    has_vendor = isinstance(results, Results) and any(row.vendor for row in results.ops)
    squares = " Squares are cuBLAS, cuDNN and SDPA, through PyTorch." if has_vendor else ""
    legend = f"The line is the published peak: {results.dram_gb_per_s:,.0f} GB/s, then the tensor cores' rate."
    add(
        body,
        "p",
        f"{legend} Circles are tcsched's kernels, numbered as below; hover over one for its workload.{squares}",
        "faint",
    )


def _add_table(parent: Element, table: Table, id_prefix: str) -> None:
    element = add(add(parent, "div", kind="scroll"), "table")
    heading, rows = add(add(element, "thead"), "tr"), add(element, "tbody")
    for column in ("#", *table.columns):
        add(heading, "th", column, "text" if column in TEXT_COLUMNS else None, scope="col")
    for number, cells in enumerate(table.rows, start=1):
        row = add(rows, "tr", id=f"{id_prefix}{number}")
        add(row, "td", str(number), "faint")
        for column, text in zip(table.columns, cells, strict=True):
            kinds = {"text": column in TEXT_COLUMNS, column: column in ("workload", "layers", "config")}
            kinds["bad"] = text.lower() in (FAILED, SLOWER)
            first, *rest = text.split(",") if column == "workload" else [text]
            cell = add(row, "td", first + "," * bool(rest), " ".join(kind for kind in kinds if kinds[kind]))
            # A spec has no spaces, so it may break after a comma.
            for index, part in enumerate(rest, start=1):
                add(cell, "wbr").tail = part + "," * (index < len(rest))
