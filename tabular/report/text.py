"""Render a result as plain text, with the findings first."""

import textwrap
from collections.abc import Sequence

from tabular.findings import Cause, Finding
from tabular.messages import Interface
from tabular.report import tables
from tabular.report.escaping import escape_control_characters

MAX_LINE_WIDTH = 100
MAX_TABLE_ROWS = 30
MAX_CELL_WIDTH = 48
INDENT = "  "
# Other findings are shown only if they are notable.
ALWAYS_SHOWN_CODES = ("gate", "threshold", "worse_than_baseline", "files_passed_over")


def _wrap_text(text: str, indent_level: int = 1) -> list[str]:
    return textwrap.wrap(
        escape_control_characters(text),
        MAX_LINE_WIDTH,
        initial_indent=INDENT * indent_level,
        subsequent_indent=INDENT * indent_level,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _render_table(table: tables.ReportTable) -> list[str]:
    from tabulate import tabulate

    rows = [
        [escape_control_characters(cell)[:MAX_CELL_WIDTH] for cell in row]
        for row in [table.header, *table.rows[:MAX_TABLE_ROWS]]
    ]
    body = tabulate(rows, tablefmt="plain", disable_numparse=True)
    lines = textwrap.indent(body, INDENT).split("\n")
    omitted_count = len(table.rows) - MAX_TABLE_ROWS
    if omitted_count > 0:
        lines.append(f"{INDENT}and {omitted_count:,} more; the JSON result lists all")
    return [escape_control_characters(table.title), *lines, *_wrap_text(table.note)]


def _render_finding(finding: Finding, interface: Interface) -> list[str]:
    return [
        f"{finding.status.upper()} {finding.code}",
        *_wrap_text(finding.message),
        *_wrap_text(finding.render_advice(interface)),
    ]


def _render_causes(causes: Sequence[Cause], interface: Interface) -> list[str]:
    lines = ["Causes, most likely first"]
    for cause in causes:
        lines += _wrap_text(f"{cause.verdict}: {cause.message}")
        lines += _wrap_text(cause.evidence, indent_level=2)
        if cause.verdict != "ruled out":
            lines += _wrap_text(cause.render_advice(interface), indent_level=2)
    return lines


def render_text(view: tables.ResultView, interface: Interface) -> str:
    """Render `view`, with options in the syntax of `interface`."""
    paragraphs = []
    if view.findings:
        paragraphs.append([f"Checks: {view.status_summary}."])
    for finding in view.findings:
        if finding.is_notable or finding.code in ALWAYS_SHOWN_CODES:
            paragraphs.append(_render_finding(finding, interface))
    if view.causes:
        paragraphs.append(_render_causes(view.causes, interface))
    paragraphs.extend(_render_table(table) for table in view.tables)
    paragraphs.append(
        [escape_control_characters(line) for line in (*view.summary_lines, view.footer) if line]
    )
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
