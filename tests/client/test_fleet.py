"""`Fleet`, which follows many servers, in blocking and asyncio code."""

import asyncio
import signal
import time

import pytest

from gpustat_client import Fleet, InvalidRequestError, UnavailableError, to_rows
from tests.double.machine import Error
from tests.harness import TIMEOUT_SECONDS, eventually


def statuses(fleet):
    return [node.status for node in fleet.nodes]


def test_each_node_has_a_snapshot_or_the_reason_why_not(simulated, closed_port, silent_port):
    with Fleet(f"{simulated.address},{closed_port},{silent_port}", fields="name") as fleet:
        refused, silent = fleet.nodes[1:]
        eventually(lambda: statuses(fleet) == ["live", "unreachable", "unreachable"])
        live = fleet.nodes[0]
    assert (len(live.snapshot.gpus), live.hostname) == (8, live.snapshot.hostname)
    assert not live.snapshot.gpus[0].HasField("memory")
    assert str(refused.error) == (
        f"Cannot reach {closed_port}: Connection refused. "
        "Start `gpustat-svc serve` there, or check the address."
    )
    assert str(silent.error) == f"{silent_port} did not answer in time."
    assert refused.snapshot is silent.snapshot is None


def test_a_frozen_or_stopped_node_has_no_figures_until_it_is_back(serve, socket_path):
    server, updates = serve("--listen", f"unix:{socket_path}", NODE_NAME="one"), []
    arguments = {"interval": 0.1, "timeout": TIMEOUT_SECONDS, "on_update": updates.append}
    with Fleet([server.address], **arguments) as fleet:
        server.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: updates and updates[-1].status == "stale")
            (node,) = fleet.nodes
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert (node.snapshot, node.hostname, type(node.error)) == (None, "one", UnavailableError)
        eventually(lambda: statuses(fleet) == ["live"])
        server.stop(signal.SIGKILL)
        eventually(lambda: statuses(fleet) == ["unreachable"])
        assert fleet.nodes[0].snapshot is None
        serve("--listen", server.address)
        eventually(lambda: statuses(fleet) == ["live"])


def test_a_driver_outage_is_in_a_live_nodes_snapshot(machine, serve):
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    with Fleet(serve().address, timeout=TIMEOUT_SECONDS) as fleet:
        assert fleet.nodes[0].snapshot.error.code == "DRIVER_NOT_LOADED"


def test_a_refused_request_is_the_nodes_error(simulated):
    with Fleet(simulated.address, devices=9, timeout=TIMEOUT_SECONDS) as fleet:
        assert isinstance(fleet.nodes[0].error, InvalidRequestError)


def test_a_slow_read_only_server_is_not_taken_for_stale(serve):
    server, updates = serve("--interval", "2s", "--listen-read-only", "127.0.0.1:0"), []
    arguments = {"interval": 0.1, "timeout": TIMEOUT_SECONDS, "on_update": updates.append}
    with Fleet(server.read_only_address, **arguments):
        eventually(lambda: len(updates) >= 3)
    assert {node.status for node in updates} == {"live"}


async def test_servers_can_be_added_and_removed_in_async_code(simulated, serve):
    other, updates = serve("--max-streams", 1), asyncio.Queue()
    arguments = {"interval": 3600, "timeout": TIMEOUT_SECONDS, "on_update": updates.put}
    async with Fleet([simulated.address], **arguments) as fleet:
        assert (await updates.get()).address == simulated.address
        fleet.add(f"{other.address},{simulated.address}")
        assert statuses(fleet) == ["live", "connecting"]
        assert (await updates.get()).address == other.address
        fleet.remove(other.address)
        assert statuses(fleet) == ["live"]
        # The server allows only one stream, so this shows that the fleet's has ended.
        await asyncio.to_thread(eventually, lambda: next(other.client.watch()))
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=TIMEOUT_SECONDS)  # gRPC ends its tasks a moment later.
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_snapshot_goes_stale_even_while_the_event_loop_is_blocked(simulated):
    async with Fleet(simulated.address, stale_after=0.3, timeout=TIMEOUT_SECONDS) as fleet:
        time.sleep(0.3)  # noqa: ASYNC251
        assert statuses(fleet) == ["stale"]


def test_an_exception_in_on_update_is_logged_and_ends_nothing(simulated, caplog):
    with Fleet(simulated.address, interval=0.1, on_update=lambda _node: 1 / 0):
        eventually(lambda: sum(r.exc_info[0] is ZeroDivisionError for r in caplog.records) >= 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"addresses": "a b"}, "not an address"), ({"stale_after": 0}, "stale_after is 0")],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        Fleet(**{"addresses": "127.0.0.1:0"} | arguments)


def test_a_forked_child_gets_an_error_instead_of_a_hang(simulated, monkeypatch):
    with Fleet(simulated.address, timeout=TIMEOUT_SECONDS) as fleet:
        assert len(to_rows([None, *(node.snapshot for node in fleet.nodes)])) == 8
    monkeypatch.setattr("os.getpid", lambda: 1)
    with pytest.raises(RuntimeError, match="forked"), Fleet(simulated.address):
        pass
