"""Follows the snapshots of many servers at once."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Iterable

from gpustat_client import _requests
from gpustat_client._callbacks import in_own_task
from gpustat_client._endpoint import Endpoint, default_servers
from gpustat_client._node_stream import NodeState, NodeStream, StreamSettings
from gpustat_client._requests import Devices, Fields, Seconds, Size, timeout_seconds
from gpustat_client._tls import Tls
from gpustat_svc._base.pem import PemFiles
from gpustat_svc._base.servers import parse_servers

DEFAULT_TIMEOUT_SECONDS = 2.0


class Fleet:
    """The latest snapshots of many servers, with the reason wherever there is no fresh one.

        with Fleet("node1,node2,node3") as fleet:    # Or `async with`.
            for node in fleet.nodes:
                print(node.address, node.snapshot.summary if node.snapshot else node.error)

    It keeps one stream open to each server, and reconnects for as long as it takes. Entering the
    block waits until each server has answered or failed, but for at most `timeout`.
    """

    def __init__(
        self,
        addresses: str | Iterable[str] | None = None,
        *,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        fields: Fields = (),
        interval: Seconds | None = None,
        timeout: Seconds = DEFAULT_TIMEOUT_SECONDS,
        stale_after: Seconds | None = None,
        on_update: Callable[[NodeState], object] | None = None,
        tls: Tls | None = None,
    ) -> None:
        """Create a fleet. It connects when its block is entered.

        Args:
            addresses: The servers, as for `--server`: `host`, `host:port`, `unix:PATH` or `@FILE`,
                in a list or with commas between them. The default is $GPUSTAT_SERVER.
            devices, min_free_bytes, max_utilization_percent, healthy_only, model, fields, interval:
                See `Client.watch`.
            timeout: How long a server may take to send its first snapshot.
            stale_after: How long a snapshot counts as fresh. The default is a second more than
                three intervals.
            on_update: Called with a node's state after each snapshot and each failure. It runs on
                the event loop in `async with`, and on a background thread in `with`. It must not
                block, but may be `async def`.
            tls: The TLS settings. See `Client` for the default.

        Raises:
            ValueError: An address, a hosts file, a duration or a TLS file is invalid.
        """
        if addresses is None:
            addresses, tls = default_servers(), tls or Tls.from_environment()
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        self._settings = StreamSettings(
            _requests.watch(gpus, fields, interval, changes_only=False),
            timeout_seconds(timeout),
            None if stale_after is None else timeout_seconds(stale_after, "stale_after"),
            in_own_task(on_update),
        )
        self._tls, self._pem_files = tls, PemFiles(tls.ca, tls.cert, tls.key) if tls else None
        self._streams: dict[str, NodeStream] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # With those of servers that were removed.
        self._loop: asyncio.AbstractEventLoop | None = None  # It is set within the block.
        for entry in [addresses] if isinstance(addresses, str) else addresses:
            self.add(entry)

    @property
    def nodes(self) -> list[NodeState]:
        """The state of each server now, in the order of their addresses. Any thread may read it."""
        return [stream.state for stream in list(self._streams.values())]

    def add(self, addresses: str) -> None:
        """Follow more servers, without waiting for them.

        Args:
            addresses: One server, or several with commas between them. Known ones are skipped.
        """
        for address in map(str, parse_servers(addresses)):
            if address not in self._streams:
                stream = NodeStream(Endpoint(address, self._tls, self._pem_files), self._settings)
                self._streams[address] = stream
                if self._loop:
                    self._loop.call_soon_threadsafe(self._start, stream)

    def remove(self, addresses: str) -> None:
        """Stop following some servers.

        Args:
            addresses: As for `add`. Unknown ones are skipped.
        """
        for address in map(str, parse_servers(addresses)):
            if (stream := self._streams.pop(address, None)) and self._loop:
                self._loop.call_soon_threadsafe(stream.stop)

    async def __aenter__(self) -> "Fleet":
        if self._loop:
            raise ValueError("The fleet is already running.")
        self._loop, streams = asyncio.get_running_loop(), list(self._streams.values())
        first_updates = [self._start(stream) for stream in streams]
        try:
            for event in first_updates:
                await event.wait()
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_exception: object) -> None:
        self._loop = None
        for stream in list(self._streams.values()):
            stream.stop()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def __enter__(self) -> "Fleet":
        loop = _background_loop()
        entering = asyncio.run_coroutine_threadsafe(self.__aenter__(), loop)
        try:
            return entering.result()
        finally:
            entering.cancel()  # This matters only after Ctrl-C.

    def __exit__(self, *_exception: object) -> None:
        asyncio.run_coroutine_threadsafe(self.__aexit__(), _background_loop()).result()

    def _start(self, stream: NodeStream) -> asyncio.Event:
        """Start a stream, and return the event that is set at its first update or its end."""
        updated = asyncio.Event()
        if self._loop:  # Otherwise the block has ended since `add` was called.
            self._tasks.add(task := stream.start(updated))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _task: updated.set())
        return updated


def _background_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop of all fleets in blocking code.

    They share one, because grpc.aio logs spurious errors when it serves several loops:
    https://github.com/grpc/grpc/issues/25364
    """
    loop, pid = _start_loop()
    if pid != os.getpid():
        raise RuntimeError(
            "A Fleet cannot run in a process that was forked after its parent used one. "
            'Use the "spawn" or "forkserver" start method of multiprocessing.'
        )
    return loop


@functools.cache
def _start_loop() -> tuple[asyncio.AbstractEventLoop, int]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="gpustat-fleet", daemon=True).start()
    return loop, os.getpid()
