"""Renders the output of `fit`."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Group
from rich.text import Text

from gpustat_svc.cli.output import format_error, with_options
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.cli.servers import Answer
from gpustat_svc.model.node_names import full_name, short_names
from gpustat_svc.v1.gpu_stats_pb2 import FindFitResponse


def fit_view(response: FindFitResponse, device_count: int) -> Group:
    """Return whether a demand for this many devices fits, and a table of each device's verdict."""
    if not response.verdicts:
        return Group(text("Does not fit: no GPU is visible.", "bold red"))
    table = cells.table("GPU>", "Device", "Available>", "Verdict", "")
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


def many_fits_view(answers: Sequence[Answer[FindFitResponse]]) -> Group:
    """Return a heading about the best node, which is `answers[0]`, and one line for each node."""
    if (best := answers[0].response) and best.fits:
        name = full_name(answers[0].address, answers[0].hostname)
        heading = text(f"Fits on {name}: {','.join(best.uuids)}", "bold green")
    else:
        answered = "that answered" if answers[-1].error else "now"
        heading = text(f"Does not fit on any node {answered}.", "bold red")
    names = short_names({answer.address: answer.hostname for answer in answers})
    rows = [[text(names[answer.address]), *_node_cells(answer)] for answer in answers]
    lines = cells.aligned(("Node", "Verdict", "GPUs", ""), rows)
    for line in lines:
        line.no_wrap = False  # The reasons at the end must not be cut off.
    return Group(heading, Text(), *lines)


def _node_cells(answer: Answer[FindFitResponse]) -> list[Text]:
    """Return a node's verdict, the indices of its chosen GPUs, and the reasons."""
    if not (response := answer.response):
        assert answer.error
        return [text("unknown", "magenta"), Text(), text(format_error(answer.error), "red")]
    verdicts = response.verdicts
    chosen = ",".join(str(v.index) for v in verdicts if v.uuid in response.uuids)
    reasons = f"{sum(verdict.fits for verdict in verdicts)} of {len(verdicts)} would do"
    if response.fits:
        return [text("fits", "green"), text(chosen), text(reasons)]
    counts = Counter(verdict.code for verdict in verdicts if verdict.code)
    reasons += "".join(f"; {count} {code}" for code, count in counts.most_common())
    return [text("no", "yellow"), Text(), text(reasons)]
