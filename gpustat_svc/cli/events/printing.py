"""Prints output that comes piece by piece."""

import json

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from gpustat_client import GpuStatsError
from gpustat_svc.cli.output import handle_write_errors


def print_piece(text: str) -> bool:
    """Print text as it is, and return False if that shows that the pipe's reader has gone."""
    with handle_write_errors():
        print(text, end="", flush=True)
        return True
    return False


def message_fields(message: Message) -> dict[str, object]:
    return MessageToDict(message, preserving_proto_field_name=True)


def error_fields(error: GpuStatsError) -> dict[str, object]:
    return {"status": error.status.name, "code": error.code, "message": str(error)}


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
