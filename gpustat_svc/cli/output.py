"""What commands print, to what may be a pipe that closes or a disk that fills."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from gpustat_client import GpuStatsError
from gpustat_svc.text import printable

EXIT_NO = 1
EXIT_BAD_INPUT = 2
EXIT_UNAVAILABLE = 3


class CommandError(Exception):
    """Ends the command with one line and this exit status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def print_notice(message: str) -> None:
    """One line on stderr."""
    with suppress(OSError):
        click.echo(f"gpustat-svc: {printable(message)}", err=True)


def format_error(error: GpuStatsError) -> str:
    return f"{error.code}: {error}" if error.code else str(error)


@contextmanager
def handle_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` does.
            sys.exit(0)
        raise click.ClickException(f"Cannot write the output: {error.strerror}.") from error


def print_line(text: str) -> None:
    with handle_write_errors():
        print(text, flush=True)


def print_json(message: Message) -> None:
    fields = MessageToDict(message, preserving_proto_field_name=True)
    print_line(json.dumps(fields, separators=(",", ":")))
