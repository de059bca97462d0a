"""The entry point, which turns each expected error into one line and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Iterable
from typing import NoReturn

import click

import gpustat_svc
from gpustat_svc._base.errors import StartError
from gpustat_svc.cli import output

# The module of each command.
COMMANDS = {
    "serve": "serve",
    "extender": "extender",
    "controller": "controller",
    "web": "web",
    "watch": "watch.command",
    "fit": "fit",
    "run": "run.command",
    "events": "events.command",
    **dict.fromkeys(("show", "queue", "config"), "query"),
    "usage": "usage",
    **dict.fromkeys(("doctor", "inject"), "diagnose"),
    **dict.fromkeys(("cordon", "uncordon", "clear-faults"), "maintenance"),
}
# The sections of --help, with one line for each command.
SECTIONS = {
    "On each GPU node": {"serve": "Serve this node's GPUs over gRPC."},
    "For the author of a scheduler (docs/clients.md)": {
        "fit": "Say which GPUs fit a demand now, and why others do not.",
        "queue": "List who holds leases, and who waits for one.",
        "config": "Print a server's settings, visible GPUs and replicas.",
    },
    "For a Kubernetes operator (docs/kubernetes.md)": {
        "controller": "Report the GPUs' health and memory to Kubernetes.",
        "extender": "Keep kube-scheduler from over-committing shared GPUs.",
    },
    "For a lab's admin or researcher (docs/lab.md)": {
        "show": "Print who is on each GPU, and whether it is healthy.",
        "watch": "Show the same live, in a terminal.",
        "web": "Serve the same as a live web page.",
        "run": "Wait for a GPU, and run a command on it.",
        "events": "List what has happened, or follow it and post it to a chat.",
        "usage": "Add up the GPU-hours of each user or namespace.",
        "cordon": "Keep new work off some GPUs.",
        "uncordon": "Let cordoned GPUs take work again.",
        "clear-faults": "Forget stored faults, such as fatal XIDs.",
    },
    "If a container cannot find its GPU (docs/cdi.md)": {
        "doctor": "Check the driver, the GPUs and CDI, and say what to fix.",
        "inject": "Show what a CDI device adds to a container, and check it.",
    },
}


class _Program(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, lines in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), line) for name, line in lines.items()])


def make_group(names: Iterable[str] = COMMANDS) -> click.Group:
    """Return the program with these commands. The modules of the others are not imported."""

    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

    @click.group(cls=_Program, context_settings=settings)
    @click.version_option(gpustat_svc.__version__, message="gpustat-svc %(version)s")
    def group() -> None:
        """Say who is on each GPU, whether it is healthy, and what fits.

        Exit status: 0 success, 1 no fit or errors found, 2 bad usage or input, 3 server or driver
        unavailable.
        """

    for name in names:
        module = importlib.import_module(f"gpustat_svc.cli.{COMMANDS[name]}")
        group.add_command(getattr(module, name.replace("-", "_")))
    return group


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    _fill_standard_descriptors()
    # The kernel gives a container's first process only those signals that it has a handler for.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    # Loading only the chosen command keeps the server small.
    group = make_group([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)
    try:
        sys.exit(group.main(prog_name="gpustat-svc", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(output.EXIT_BAD_INPUT)
    except click.ClickException as error:
        _fail(error.format_message(), output.EXIT_BAD_INPUT)
    except StartError as error:
        _fail(str(error), output.EXIT_BAD_INPUT)
    except output.CommandError as error:
        _fail(str(error), error.status)
    except click.Abort:
        sys.exit(output.EXIT_INTERRUPTED)


def _fill_standard_descriptors() -> None:
    """Open /dev/null as any of stdin, stdout and stderr that is closed.

    Otherwise a socket would get that number, and libuv aborts when it closes one below 3:
    https://github.com/libuv/libuv/blob/v1.x/src/unix/core.c
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _fail(message: str, status: int) -> NoReturn:
    output.print_notice(message)
    sys.exit(status)
