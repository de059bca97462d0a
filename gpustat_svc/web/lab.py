"""Keeps what the page shows: the nodes' snapshots, a short history, and recent events.

It has its own streams from the agents, so the number of open pages makes no difference to them.
"""

import json
import math
import time
from collections import Counter, deque
from collections.abc import Sequence

import anyio
from anyio.abc import TaskStatus

from gpustat_client import AsyncClient, Fleet, NodeState, Tls
from gpustat_svc.model import word_filter
from gpustat_svc.model.node_names import distinct, short_names
from gpustat_svc.model.usage import IDLE_AFTER_SECONDS
from gpustat_svc.web import page_data
from gpustat_svc.web.recent_events import RecentEvents, is_routine, newest

HISTORY_SECONDS = 300
HISTORY_STEP_SECONDS = 2
# Pages that poll within this time share one encoding of the state.
CACHE_SECONDS = 0.5


class Lab:
    """The state of all nodes, while `run` runs."""

    def __init__(self, addresses: Sequence[str], tls: Tls | None) -> None:
        # It selects no fields, because an older server refuses the names that it does not know.
        self._fleet = Fleet(addresses, tls=tls)
        self._events = {a: RecentEvents(AsyncClient(a, tls=tls)) for a in addresses}
        # Each entry is the monotonic time of a sample, and all GPUs' values at that time as JSON.
        self._history: deque[tuple[float, str]] = deque(
            maxlen=HISTORY_SECONDS // HISTORY_STEP_SECONDS
        )
        self._cached = -math.inf, ""

    async def run(self, task_status: TaskStatus[None]) -> None:
        async with self._fleet, anyio.create_task_group() as tasks:
            for events in self._events.values():
                tasks.start_soon(events.run)
            task_status.started()
            while True:
                now = round(time.monotonic(), 3)
                sample = page_data.history_sample(now, self._fleet.nodes)
                self._history.append((now, _encode(sample)))
                await anyio.sleep(HISTORY_STEP_SECONDS)

    def state_json(self, after: float, address: str | None = None) -> bytes:
        """Return the state, with those samples of the history that are later than `after`.

        With a node's address, it also has all the events that are kept for that node.
        """
        if time.monotonic() - self._cached[0] > CACHE_SECONDS:
            self._cached = time.monotonic(), _encode(self._state(distinct(self._fleet.nodes)))
        samples = ",".join(sample for at, sample in self._history if at > after)
        own = _encode(self._node_events(address) if address in self._events else None)
        return f'{{"state":{self._cached[1]},"history":[{samples}],"nodeEvents":{own}}}'.encode()

    def _state(self, nodes: Sequence[NodeState]) -> page_data.Json:
        names = short_names({node.address: node.hostname for node in nodes})
        recent = {address: self._events[address] for address in names}
        listed = newest(recent)
        kept = Counter(is_routine(e) for events in recent.values() for _at, e in events.events)
        cut = kept - Counter(is_routine(event) for _address, event in listed)
        cut.update(each.is_routine for events in recent.values() for each in events.cut)
        return {
            "time": time.monotonic(),
            "historySeconds": HISTORY_SECONDS,
            "idleAfterSeconds": IDLE_AFTER_SECONDS,
            "filterStates": word_filter.STATES,
            "nodes": [page_data.node(node, names[node.address]) for node in nodes],
            "totals": page_data.totals(nodes),
            "events": [page_data.event(event, address) for address, event in listed],
            "eventsCut": {"routine" if routine else "other": True for routine in cut},
            "eventsMissing": [address for address, events in recent.items() if events.has_gaps],
        }

    def _node_events(self, address: str) -> page_data.Json:
        recent = self._events[address]
        return {
            "address": address,
            "events": [page_data.event(event, address) for _, event in newest({address: recent})],
            "cutIndices": list({each.gpu_index for each in recent.cut}),
        }


def _encode(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
