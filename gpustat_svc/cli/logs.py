"""The server's log: one line a record on stderr, whatever text a record holds."""

import json
import logging
from datetime import datetime, timezone

from gpustat_svc.text import printable


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{_timestamp(record)} {record.levelname:<7} {printable(record.getMessage())}"
        if record.exc_info:  # Indented, so that no line of it can pose as a record.
            trace = self.formatException(record.exc_info).split("\n")
            line += "".join(f"\n    {printable(step)}" for step in trace)
        return line


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


FORMATS = {"text": _TextFormatter, "json": _JsonFormatter}


def set_up(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[log_format]())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("aiohttp.server").addFilter(_is_server_error)
    for package in ("gpustat_svc", "gpustat_client"):
        logging.getLogger(package).setLevel(logging.INFO)


def _is_server_error(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each caller that sends it nonsense, or hangs up."""
    error = record.exc_info[1] if record.exc_info else None
    is_bad_request = type(error).__module__ == "aiohttp.http_exceptions"
    return not (is_bad_request or isinstance(error, ConnectionError))


def _timestamp(record: logging.LogRecord) -> str:
    time = datetime.fromtimestamp(record.created, timezone.utc)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
