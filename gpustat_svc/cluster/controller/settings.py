"""The controller's options."""

import re
from typing import NamedTuple

from gpustat_svc._base.address import TcpAddress
from gpustat_svc._base.text import quoted


class TaintLimit(NamedTuple):
    """The most nodes that may be tainted at a time."""

    amount: int
    is_percentage: bool

    def __str__(self) -> str:
        return f"{self.amount}%" if self.is_percentage else str(self.amount)

    def of(self, gpu_node_count: int) -> int:
        """Return the limit in a cluster. A percentage is rounded down, but never to zero."""
        return max(1, self.amount * gpu_node_count // 100) if self.is_percentage else self.amount


DEFAULT_TAINT_LIMIT = TaintLimit(10, is_percentage=True)


class ControllerSettings(NamedTuple):
    """What the controller does besides keeping the condition."""

    taint_devices: bool = False
    taint_owner: str | None = None
    wait_for_device_taints: bool = False
    taint_limit: TaintLimit | None = None  # It is None if no node is to be tainted.
    advertise_memory: bool = False
    http: TcpAddress | None = None


def parse_taint_limit(text: str) -> TaintLimit:
    """Return a limit on the tainted nodes, such as 5 or 10%."""
    match = re.fullmatch(r"([0-9]{1,9})(%?)", text.strip())
    if not match or int(match[1]) < 1 or (match[2] and int(match[1]) > 100):
        raise ValueError(
            f"{quoted(text)} is neither a number of at least 1, nor a percentage from 1% to 100%."
        )
    return TaintLimit(int(match[1]), bool(match[2]))
