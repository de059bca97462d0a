"""Renders the output of `usage`, as a table or as CSV."""

import csv
import io
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from rich.console import Group

from gpustat_svc._base.text import printable
from gpustat_svc.cli.output import handle_write_errors, print_notice
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.render.screen import print_view
from gpustat_svc.v1.usage_pb2 import GetUsageResponse, Usage

_FIELDS = ("held_gpu_hours", "busy_gpu_hours", "unmeasured_gpu_hours")
_NO_NAME = {"user": "(unknown)", "namespace": "(none or unknown)"}
# A spreadsheet takes these for a truth value or a date, although they begin with a letter.
_WORD_WITH_A_VALUE = re.compile(
    r"(true|false)\s*|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]*\d\s*",
    re.IGNORECASE,
)


class UsageReport(NamedTuple):
    """The sums over some nodes."""

    by: str  # "user" or "namespace".
    start: datetime
    end: datetime
    usages: Sequence[Usage]
    by_node: Mapping[str, GetUsageResponse]

    @property
    def totals(self) -> list[float]:
        return [sum(getattr(usage, field) for usage in self.usages) for field in _FIELDS]

    @property
    def heading(self) -> str:
        count = len(self.by_node)
        nodes = next(iter(self.by_node)) if count == 1 else f"{count} nodes"
        start, end = (f"{time.astimezone():%Y-%m-%d %H:%M %Z}" for time in (self.start, self.end))
        return f"GPU-hours on {nodes} from {start} until {end}"

    @property
    def unobserved(self) -> str:
        hours = {name: r.unobserved.ToMilliseconds() / 3.6e6 for name, r in self.by_node.items()}
        places = [f"{count:,.2f} h on {name}" for name, count in hours.items() if count >= 0.005]
        return f"Unobserved: {', '.join(places) or 'none'}."


def print_table(report: UsageReport) -> None:
    count = 3 if report.totals[2] else 2  # Most nodes have no unmeasured time.
    table = cells.table(report.by.upper(), *("HELD>", "BUSY>", "UNMEASURED>")[:count])
    table.columns[0].no_wrap, table.columns[0].overflow = False, "fold"  # No number may be cut.
    for usage in report.usages:
        name = text(usage.name) if usage.name else text(_NO_NAME[report.by], "dim")
        table.add_row(name, *(f"{getattr(usage, field):,.2f}" for field in _FIELDS[:count]))
    table.add_row("Total", *(f"{total:,.2f}" for total in report.totals[:count]), style="bold")
    print_view(Group(text(report.heading), table, text(report.unobserved)))


def print_csv(report: UsageReport) -> None:
    """Print a row for each name. The total goes to stderr, so that a column can be added up."""
    writer = csv.writer(content := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([report.by, *_FIELDS])
    for usage in report.usages:
        name = _as_text(usage.name) if usage.name else _NO_NAME[report.by]
        writer.writerow([name, *(round(getattr(usage, field), 4) for field in _FIELDS)])
    with handle_write_errors():
        # Excel needs the byte order mark to read a file as UTF-8.
        sys.stdout.buffer.write(content.getvalue().encode("utf-8-sig"))
        sys.stdout.buffer.flush()
    held, busy, _unmeasured = report.totals
    print_notice(f"{report.heading}: {held:,.2f} held, {busy:,.2f} busy. {report.unobserved}")


def _as_text(name: str) -> str:
    """Return a name, after an apostrophe if a spreadsheet could take it for a formula or a value.

    See https://owasp.org/www-community/attacks/CSV_Injection
    """
    name = printable(name)
    return name if name[0].isalpha() and not _WORD_WITH_A_VALUE.fullmatch(name) else f"'{name}"
