"""The entry point, which turns each expected error into one line and an exit status."""

import os
import sys
from typing import NoReturn

import click

import gpustat_svc
from gpustat_client import GpuStatsError
from gpustat_svc.cli import output
from gpustat_svc.cli.diagnose import doctor, inject
from gpustat_svc.cli.extender import extender
from gpustat_svc.cli.fit import fit
from gpustat_svc.cli.maintenance import clear_faults, cordon, uncordon
from gpustat_svc.cli.query import config, events, queue, show
from gpustat_svc.cli.run.command import run
from gpustat_svc.cli.serve import serve
from gpustat_svc.cli.watch.command import watch
from gpustat_svc.cli.web import web
from gpustat_svc.errors import StartError


@click.group(
    commands=[
        *(serve, extender, web),
        *(show, watch, events, config, fit, run, queue),
        *(doctor, inject, cordon, uncordon, clear_faults),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(gpustat_svc.__version__, message="gpustat-svc %(version)s")
def cli() -> None:
    """Serve this node's GPU readings over gRPC, query servers, or diagnose the node.

    Exit status: 0 success, 1 no fit or errors found, 2 bad usage or input, 3 server or driver
    unavailable.
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    _fill_standard_descriptors()
    try:
        sys.exit(cli.main(prog_name="gpustat-svc", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(output.EXIT_BAD_INPUT)
    except click.ClickException as error:
        _fail(error.format_message(), output.EXIT_BAD_INPUT)
    except StartError as error:
        _fail(str(error), output.EXIT_BAD_INPUT)
    except GpuStatsError as error:
        _fail(output.format_error(error), output.exit_status(error))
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
