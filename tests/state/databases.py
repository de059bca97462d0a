"""Fills and inspects state databases."""

import itertools
import sqlite3
import time
from contextlib import closing, contextmanager

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.agent.store.event_table import row_of
from gpustat_svc.v1.events_pb2 import EVENT_KIND_PROCESS, Event

HOUR_NS = 3600 * 10**9


def add_events(directory, uuids, messages, age_ns=HOUR_NS // 2, code="PROCESS_ENDED"):
    """Store one event with each message, a millisecond apart, on each of the GPUs in turn."""
    rows, start_ns = [], time.time_ns() - age_ns
    for number, (message, uuid) in enumerate(zip(messages, itertools.cycle(uuids))):
        event = Event(kind=EVENT_KIND_PROCESS, code=code, message=message, uuid=uuid)
        event.event_time.FromNanoseconds(start_ns + number * 10**6)
        rows.append(row_of(event, writer=time.time_ns()))
    StateDatabase(directory, Clock()).write([], rows)


def query(directory, statement):
    with closing(sqlite3.connect(directory / "state.db", timeout=30)) as connection, connection:
        return connection.execute(statement).fetchall()


@contextmanager
def locked(directory, kind="EXCLUSIVE"):
    with closing(sqlite3.connect(directory / "state.db", timeout=30)) as connection:
        connection.execute(f"BEGIN {kind}")
        yield
