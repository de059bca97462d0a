"""Standard output, which may be a pipe that closes or a disk that fills."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        if isinstance(error, BrokenPipeError):  # The reader has had enough, as `head` does.
            sys.exit(0)
        raise click.ClickException(f"Cannot write the output: {error.strerror}.") from error


def print_line(text: str) -> None:
    with writing():
        print(text, flush=True)


def print_json(message: Message) -> None:
    fields = MessageToDict(message, preserving_proto_field_name=True)
    print_line(json.dumps(fields, separators=(",", ":")))
