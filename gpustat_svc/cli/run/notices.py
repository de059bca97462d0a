"""Prints the notices of `run`, which must never wait for stderr, because that holds up a lease."""

import logging
from collections.abc import Iterable

from gpustat_svc.cli.output import notice, with_options
from gpustat_svc.net import stderr


def notify(message: str) -> None:
    stderr.writer().write_line(notice(with_options(message)))


class NoticeHandler(logging.Handler):
    """Prints what the client logs about the lease: disconnections, faults, warnings and its loss.

    None of these events stops the user's command.
    """

    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage())


def format_indices(indices: Iterable[int]) -> str:
    """Return words such as "GPU 2" or "GPUs 0-3,6"."""
    ordered = sorted(set(indices))
    firsts = [index for index in ordered if index - 1 not in ordered]
    lasts = [index for index in ordered if index + 1 not in ordered]
    ranges = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return f"{'GPUs' if len(ordered) > 1 else 'GPU'} {','.join(ranges)}"


def format_seconds(seconds: float) -> str:
    """Return a time such as "2.5 s", "3 min 20 s" or "2 h 5 min"."""
    if round(seconds, 1) < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
