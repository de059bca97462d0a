"""Configures logging for `serve` and `extender`: one line for each record, on stderr."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone

from gpustat_svc._base.text import printable
from gpustat_svc.net import stderr

log = logging.getLogger(__name__)


class _TextFormatter(logging.Formatter):
    """Formats a record as its time, level and message, with control characters escaped."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"{_timestamp(record)} {record.levelname:<7} {printable(record.getMessage())}"
        if record.exc_info:
            # The traceback is indented so that none of its lines can be mistaken for a record.
            trace = self.formatException(record.exc_info).split("\n")
            line += "".join(f"\n    {printable(part)}" for part in trace)
        return line


class _JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object."""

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


class _StderrHandler(logging.Handler):
    """Writes records without ever blocking, and says how many it had to drop."""

    _reported_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        writer = stderr.writer()
        if writer.write_line(self.format(record)) and writer.dropped_count > self._reported_count:
            count = writer.dropped_count - self._reported_count
            self._reported_count += count
            log.warning("%d earlier log lines were dropped, because nothing read them.", count)


@contextmanager
def to_stderr(log_format: str) -> Iterator[None]:
    """Log this project's records from INFO up, and those of libraries from WARNING up."""
    handler = _StderrHandler()
    handler.setFormatter(FORMATS[log_format]())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("aiohttp.server").addFilter(_is_server_error)
    for package in ("gpustat_svc", "gpustat_client"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        yield
    finally:
        stderr.writer().flush()


def _is_server_error(record: logging.LogRecord) -> bool:
    """Return False for an aiohttp record about a malformed request or a dropped connection.

    aiohttp logs a traceback for these, so any client could fill the log:
    https://github.com/aio-libs/aiohttp/issues/7817
    """
    error = record.exc_info[1] if record.exc_info else None
    # The module is compared by name so that a server without --http never imports aiohttp.
    is_bad_request = type(error).__module__ == "aiohttp.http_exceptions"
    return not (is_bad_request or isinstance(error, ConnectionError))


def _timestamp(record: logging.LogRecord) -> str:
    """Return the record's time in RFC 3339 format, in UTC."""
    time = datetime.fromtimestamp(record.created, timezone.utc)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
