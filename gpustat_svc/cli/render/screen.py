"""Prints views: in color on a terminal, and as plain text into a pipe."""

import io
import sys

from rich.console import Console, RenderableType

from gpustat_svc.cli.output import handle_write_errors, print_line

# Output into a pipe is this wide, so that no line is cut or wrapped before grep sees it.
PIPE_WIDTH = 1000


def print_view(view: RenderableType) -> None:
    """Print a view on stdout, without the trailing spaces with which rich pads its lines."""
    console = stdout_console()
    with handle_write_errors(), console.capture() as capture:
        console.print(view)
    print_line("\n".join(line.rstrip() for line in capture.get().splitlines()))


def stdout_console() -> Console:
    """Return a console for stdout that interprets no markup."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A GPU or process name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console
