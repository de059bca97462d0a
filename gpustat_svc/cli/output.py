"""The exit statuses, and printing that copes with a closed pipe or a full disk."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from gpustat_svc._base.text import printable

if TYPE_CHECKING:  # `serve` has no use for the client library.
    from gpustat_client import GpuStatsError

EXIT_NEGATIVE_ANSWER = 1  # The demand does not fit, or a check found errors.
EXIT_BAD_INPUT = 2
EXIT_UNAVAILABLE = 3
EXIT_INTERRUPTED = 130
# These commands print until they are stopped, so they must end when nobody reads any more.
_ENDLESS_COMMANDS = ("watch",)


class CommandError(Exception):
    """An error that ends the command with a one-line message and the given exit status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def notice(message: str) -> str:
    """Return a message as one line for stderr, with the program's name first."""
    return f"gpustat-svc: {printable(message)}"


def print_notice(message: str) -> None:
    """Print a `notice`. A failed write is ignored."""
    try:
        click.echo(notice(message), err=True)
    except OSError:
        _discard_output(sys.stderr)


def with_options(message: str) -> str:
    """Return a message from the API with the command's option in place of the request's field."""
    return message.replace("demand.allow_mig", "--allow-mig")


def format_error(error: "GpuStatsError") -> str:
    """Return a failed call's message, preceded by its code if it has one."""
    return f"{error.code}: {error}" if error.code else str(error)


def exit_status(error: "GpuStatsError") -> int:
    is_bad_input = error.status.name in ("INVALID_ARGUMENT", "NOT_FOUND")
    return EXIT_BAD_INPUT if is_bad_input else EXIT_UNAVAILABLE


@contextmanager
def handle_write_errors() -> Iterator[None]:
    """End the command with an error if writing to stdout fails, unless that is a closed pipe.

    If a reader such as `head` has exited, the command goes on without output, because its exit
    status may be its answer. One that has no end of its own exits with 0.
    """
    try:
        yield
    except OSError as error:
        _discard_output(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise click.ClickException(f"Cannot write the output: {error.strerror}.") from error
        if click.get_current_context().command.name in _ENDLESS_COMMANDS:
            sys.exit(0)


def _discard_output(stream: TextIO) -> None:
    """Send all that is still written to a stream to /dev/null.

    Python flushes the stream again at exit, and would change the exit status if that failed:
    https://docs.python.org/3/library/signal.html#note-on-sigpipe
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_line(text: str) -> None:
    """Print a line on stdout and flush it, so that a pipe receives it at once."""
    with handle_write_errors():
        print(text, flush=True)


def print_json(message: Message) -> None:
    """Print a message as one line of JSON, with the field names of the .proto file."""
    _print_fields(MessageToDict(message, preserving_proto_field_name=True))


def print_node_json(address: str, response: Message | None, error: "GpuStatsError | None") -> None:
    """Print a line of JSON with a server's address, and either its response or its error."""
    fields: dict[str, object] = {"server": address}
    if error:
        fields["error"] = {"status": error.status.name, "code": error.code, "message": str(error)}
    elif response:
        fields |= MessageToDict(response, preserving_proto_field_name=True)
    _print_fields(fields)


def _print_fields(fields: object) -> None:
    print_line(json.dumps(fields, separators=(",", ":")))
