"""The unary calls and watches of the blocking and asyncio clients."""

import asyncio
import inspect
import pickle
import re
import signal
import subprocess
import sys
import threading
from contextlib import aclosing
from datetime import timedelta

import grpc
import pytest

from gpustat_client import (
    AsyncClient,
    Client,
    Fleet,
    GpuStatsError,
    InvalidRequestError,
    UnavailableError,
    to_rows,
)
from gpustat_svc.testing import SimulatedServer
from tests.harness import TIMEOUT_SECONDS, environment, eventually


@pytest.mark.parametrize(
    "method",
    ["__init__", *(name for name in vars(Client) if not name.startswith("_"))],
)
def test_both_clients_take_the_same_arguments(method):
    sync, aio = (inspect.signature(getattr(kind, method)) for kind in (Client, AsyncClient))
    assert sync.parameters == aio.parameters


@pytest.mark.parametrize(
    "devices", [[1, "3"], "1,3", "3, 1", range(1, 4, 2), iter([1, 3])], ids=type
)
def test_devices_may_be_a_string_or_any_iterable(simulated, devices):
    snapshot = simulated.client.snapshot(devices=devices, max_age=timedelta(hours=1))
    assert [gpu.index for gpu in snapshot.gpus] == [1, 3]


async def test_the_async_client_gets_config_snapshots_and_errors(simulated):
    selection = {"devices": [4, 6], "healthy_only": True, "min_free_bytes": 1, "fields": "name"}
    async with AsyncClient(simulated.address) as client:
        assert (await client.config()).server.simulated
        async with aclosing(client.watch(**selection, interval=0.1)) as stream:
            snapshots = [
                await client.snapshot(**selection),
                await anext(stream),
                await anext(stream),
            ]
        assert [[gpu.index for gpu in snapshot.gpus] for snapshot in snapshots] == [[4]] * 3
        for call in (client.snapshot(devices=9), anext(client.watch(devices=9))):
            with pytest.raises(GpuStatsError, match="'9' names no visible GPU") as caught:
                await call
            assert caught.value.code == "DEVICE_NOT_FOUND"


@pytest.mark.parametrize(
    ("fixture", "status"),
    [
        ("closed_port", grpc.StatusCode.UNAVAILABLE),
        ("silent_port", grpc.StatusCode.DEADLINE_EXCEEDED),
    ],
)
async def test_every_call_fails_within_the_timeout_if_no_server_answers(request, fixture, status):
    address = request.getfixturevalue(fixture)
    with Client(address, timeout=0.7) as sync:
        async with AsyncClient(address, timeout=0.7) as aio:
            blocking = (sync.snapshot, sync.config, lambda: next(sync.watch()))
            calls = (*map(asyncio.to_thread, blocking), aio.snapshot(), aio.config())
            errors = await asyncio.gather(*calls, anext(aio.watch()), return_exceptions=True)
    for error in errors:
        assert isinstance(error, UnavailableError)
        assert address in str(error)
    assert {(error.status, error.code) for error in errors} == {(status, None)}


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop_signal: stop_signal.name
)
async def test_a_watch_reconnects_after_a_server_restart(serve, socket_path, stop_signal):
    server = serve("--listen", f"unix:{socket_path}")
    disconnects = []
    with Client(server.address, timeout=TIMEOUT_SECONDS) as sync_client:
        async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as async_client:
            sync = sync_client.watch(interval=3600, on_disconnect=disconnects.append)
            aio = async_client.watch(interval=3600, on_disconnect=disconnects.append)
            before = {
                next(sync).server_start_time.nanos,
                (await anext(aio)).server_start_time.nanos,
            }
            server.stop(stop_signal)
            waiting = asyncio.gather(asyncio.to_thread(next, sync), anext(aio))
            await asyncio.sleep(0.5)  # Several attempts to reconnect fail in this time.
            serve("--listen", server.address)
            after = {snapshot.server_start_time.nanos for snapshot in await waiting}
            await aio.aclose()
    assert len(before) == len(after) == 1
    assert before != after
    assert [error.status for error in disconnects] == [grpc.StatusCode.UNAVAILABLE] * 2


def test_a_watch_logs_a_disconnection_to_the_retry_logger(serve, caplog):
    server = serve()
    with Client(server.address, timeout=TIMEOUT_SECONDS) as client:
        stream = client.watch(interval=3600)
        next(stream)
        server.stop()
        threading.Thread(target=list, args=[stream]).start()
        assert eventually(lambda: caplog.records)[0].name == "gpustat_client.retry"


def test_a_watch_waits_for_a_server_that_is_still_starting(serve, socket_path):
    address = f"unix:{socket_path}"
    with Client(address, timeout=TIMEOUT_SECONDS) as client:
        stream = client.watch(on_disconnect=lambda _error: serve("--listen", address))
        assert len(next(stream).gpus) == 4


def test_closing_ends_a_watch_in_another_thread(simulated):
    client = Client(simulated.address)
    stream = client.watch(interval=3600, healthy_only=True, on_disconnect=pytest.fail)
    next(stream)
    threading.Timer(0.1, client.close).start()
    assert list(stream) == []
    with pytest.raises(ValueError, match="closed"):
        client.snapshot()


async def test_closing_ends_an_async_watch_but_cancelling_raises(simulated):
    async with AsyncClient(simulated.address) as client:
        streams = [client.watch(interval=3600, on_disconnect=pytest.fail) for _ in range(2)]
        for stream in streams:
            await anext(stream)
        ended, cancelled = (asyncio.ensure_future(anext(stream, "end")) for stream in streams)
        await asyncio.sleep(0.1)
        cancelled.cancel()
    assert await ended == "end"
    with pytest.raises(asyncio.CancelledError):
        await cancelled


SYNC_SCRIPT = """
stream = Client().watch()
count = len(next(stream).gpus)
"""
ASYNC_SCRIPT = """
async def main():
    async for snapshot in AsyncClient().watch():
        return len(snapshot.gpus)
count = asyncio.run(main())
"""


@pytest.mark.parametrize("script", [SYNC_SCRIPT, ASYNC_SCRIPT], ids=["sync", "async"])
def test_a_script_exits_silently_imports_little_and_skips_proxies(simulated, closed_port, script):
    program = f"import asyncio, sys; from gpustat_client import *{script}"
    program += 'print(count, sorted({"anyio", "click", "pynvml", "rich"} & set(sys.modules)))'
    variables = environment(GPUSTAT_SERVER=simulated.address, grpc_proxy=f"http://{closed_port}")
    variables |= {"no_proxy": "", "no_grpc_proxy": ""}
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=variables,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "8 []\n", "")


@pytest.mark.parametrize("address", ["node", ":1", "a:65536", "http://a:1", "::1:5", "unix:"])
def test_a_malformed_address_is_refused_at_once(address):
    with pytest.raises(ValueError, match=repr(address)):
        Client(address)


def test_the_timeout_must_be_a_positive_finite_duration(simulated):
    with Client(simulated.address, timeout=timedelta(minutes=1)) as client:
        assert next(client.watch()).simulated
    for bad in (None, 0, -1, float("inf"), float("nan"), "5"):
        with pytest.raises(ValueError, match="timeout is"):
            Client(timeout=bad)


async def test_closing_lets_an_async_call_finish(machine, serve):
    server = serve()
    async with AsyncClient(server.address, timeout=TIMEOUT_SECONDS) as client:
        await client.config()
        machine.break_calls("sleep 10")
        call = asyncio.create_task(client.snapshot(max_age=0))
        await asyncio.sleep(0.05)
    assert len((await call).gpus) == 4


@pytest.mark.parametrize("size", ["70GiB", "75.2 GB", 75.2e9, 70 << 30])
def test_a_size_may_be_text_or_a_float(simulated, size):
    verdicts = simulated.client.find_fit(size, min_free_bytes=size).verdicts
    assert [verdict.index for verdict in verdicts if verdict.fits] == [4, 5]


@pytest.mark.parametrize("size", ["8", "8G", "lots", float("nan"), float("inf")])
def test_a_bad_size_is_refused_by_its_arguments_name(simulated, size):
    with pytest.raises(ValueError, match=r"^memory_bytes: "):
        simulated.client.find_fit(size)


async def test_an_error_keeps_grpcs_own_as_its_cause_and_can_be_pickled(simulated):
    async with AsyncClient(simulated.address) as client:
        calls = (
            asyncio.to_thread(simulated.client.snapshot, devices=9),
            asyncio.to_thread(next, simulated.client.watch(fields="none")),
            client.snapshot(devices=9),
            anext(client.watch(fields="none")),
        )
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, InvalidRequestError)
            assert isinstance(error.__cause__, grpc.RpcError)
            copy = pickle.loads(pickle.dumps(error))
            assert (type(copy), copy.code, str(copy)) == (type(error), error.code, str(error))


async def test_an_async_on_disconnect_is_awaited_and_may_end_the_watch(serve):
    async def give_up(error):
        await asyncio.sleep(0)
        raise LookupError(error.code)

    server = serve()
    with pytest.raises(TypeError, match="on_disconnect is a coroutine function"):
        next(server.client.watch(on_disconnect=give_up))
    async with AsyncClient(server.address) as client:
        stream = client.watch(interval=3600, on_disconnect=give_up)
        await anext(stream)
        server.stop()
        with pytest.raises(LookupError, match="SHUTTING_DOWN"):
            await anext(stream)


def test_a_client_refuses_a_list_of_servers_in_the_environment(monkeypatch):
    monkeypatch.setenv("GPUSTAT_SERVER", "127.0.0.1:1,127.0.0.1:2")
    with pytest.raises(ValueError, match="use Fleet"):
        Client()


@pytest.mark.parametrize("exported", [Client, Fleet, SimulatedServer, to_rows])
def test_every_parameter_is_documented(exported):
    members = inspect.getmembers(exported, inspect.isfunction)
    functions = [f for name, f in members if name == "__init__" or not name.startswith("_")]
    for function in functions or [exported]:
        entries = re.findall(r"^    ([\w, ]+):", inspect.getdoc(function), re.MULTILINE)
        documented = set(", ".join(entries).split(", "))
        assert set(inspect.signature(function).parameters) - documented <= {"self"}, function
