"""Renders the output of `fit`."""

from rich.console import Group
from rich.text import Text

from gpustat_svc.cli.output import with_options
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.v1.gpu_stats_pb2 import FindFitResponse


def fit_view(response: FindFitResponse, device_count: int) -> Group:
    """Return whether a demand for this many devices fits, and a table of each device's verdict."""
    if not response.verdicts:
        return Group(text("Does not fit: no GPU is visible.", "bold red"))
    table = cells.table("GPU>", "Device", "Available>", "Verdict", "")
    table.columns[-1].no_wrap = False
    for verdict in response.verdicts:
        label = text(verdict.code, "yellow") if verdict.code else text("fits", "green")
        table.add_row(
            cells.field(verdict, "index"),
            text(verdict.uuid[:12] or cells.UNKNOWN),
            cells.mebibytes(verdict, "available_bytes"),
            text("chosen", "bold green") if verdict.uuid in response.uuids else label,
            text(with_options(verdict.message)),
        )
    if response.fits:
        return Group(text(f"Fits: {','.join(response.uuids)}", "bold green"), Text(), table)
    count, total = sum(verdict.fits for verdict in response.verdicts), len(response.verdicts)
    needs = f": it needs {device_count} distinct devices, and"
    why = f"{needs} {count} would do" if count else ""
    if total < device_count:
        why = f"{needs} has only {total} to choose from"
    return Group(text(f"Does not fit{why}.", "bold red"), Text(), table)
