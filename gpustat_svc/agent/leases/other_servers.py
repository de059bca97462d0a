"""Keeps servers that share a state directory from both leasing out one device.

A server locks a device before it grants a lease on it, and for as long as it has any there. To the
other servers, that device is leased whole. A suspended server keeps its locks. Those of one that
has gone are remembered for a while, but only by the servers that saw them.
"""

import asyncio
import math
import zlib
from collections.abc import Callable, Set

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.leases.account import Account
from gpustat_svc.agent.store.locks import DirectoryLocks
from gpustat_svc.model.devices import mig_instance_ids
from gpustat_svc.v1.snapshot_pb2 import MigDevice

HOLDER = "another server"
# The locks are read this often while there are other servers, and while there are none.
CHECK_INTERVAL_SECONDS, ALONE_CHECK_INTERVAL_SECONDS = 0.25, 2.0
# A grant waits until the others must have seen its lock, in case this server dies right after it.
NOTICE_SECONDS = 0.3
# A server that has gone gets this long to come back, and then its holders get the grace period.
RESTART_SECONDS = 10.0
# Two servers may both lock a device for a moment. After this long, both have leased it out.
CLASH_SECONDS = 1.0
# The low bits of a key tell the MIG GPU instances of one GPU apart, and are 0 for the whole GPU.
_INSTANCE_BITS = 8
_INSTANCE_MASK = (1 << _INSTANCE_BITS) - 1


class OtherServers:
    """What the other servers have leased out. `on_change` is called whenever that changes."""

    def __init__(
        self, locks: DirectoryLocks, grace: float, clock: Clock, on_change: Callable[[], None]
    ) -> None:
        self._locks = locks
        self._grace = grace
        self._clock = clock
        self._on_change = on_change
        self._own: dict[int, float] = {}  # When this server took each of its keys.
        self._by_server: dict[int, set[int]] = {}
        self._kept_until: dict[int, float] = {}  # For the keys of servers that have gone.
        self._taken: set[int] = set()
        self._clash_since: dict[int, float] = {}  # For the own keys that another server has too.
        self._clashes: set[int] = set()  # Those of them that have lasted.

    async def run(self) -> None:
        while True:
            is_alone = not (self._by_server or self._taken)
            await asyncio.sleep(
                ALONE_CHECK_INTERVAL_SECONDS if is_alone else CHECK_INTERVAL_SECONDS
            )
            self.check()

    def check(self) -> None:
        """Read the other servers' locks."""
        now, before = self._clock.monotonic(), self._by_server
        self._by_server = self._locks.held_by_others()
        for server in before.keys() - self._by_server.keys():
            self._kept_until |= dict.fromkeys(before[server], now + RESTART_SECONDS + self._grace)
        held = set().union(*self._by_server.values())
        self._kept_until = {
            key: until for key, until in self._kept_until.items() if now < until and key not in held
        }
        known, self._taken = (self._taken, self._clashes), held | self._kept_until.keys()
        since = {key: self._clash_since.get(key, now) for key in filter(self._is_taken, self._own)}
        self._clash_since = since
        self._clashes = {key for key in since if now >= since[key] + CLASH_SECONDS}
        if (self._taken, self._clashes) != known:
            self._on_change()

    def has_leased(self, account: Account) -> bool:
        keys = (key_of_uuid(device.uuid) for device in account.devices)
        return bool(self._taken) and any(map(self._is_taken, (key_of(account), *keys)))

    def has_leased_too(self, account: Account) -> bool:
        """Return whether two servers have leased out a device, having missed each other's locks."""
        return bool(self._clashes) and key_of(account) in self._clashes

    def lock(self, keys: Set[int]) -> float:
        """Lock some devices, and return from when they may be granted, which may be never."""
        before, now = self._own, self._clock.monotonic()
        if not before.keys() >= keys:
            self._own = dict.fromkeys(keys, now) | before
            self._locks.hold(self._own.keys())
            # Each server locks before it looks, so of two that do so at once, one sees the other.
            self.check()
            if any(map(self._is_taken, keys)):
                self.keep_only(before.keys())
                return math.inf
        return (
            max(map(self._own.__getitem__, keys)) + NOTICE_SECONDS if self._by_server else -math.inf
        )

    def keep_only(self, keys: Set[int]) -> None:
        """Unlock all other devices."""
        if not keys >= self._own.keys():
            self._own = {key: at for key, at in self._own.items() if key in keys}
            self._locks.hold(self._own.keys())

    def close(self) -> None:
        """Look to the others like a server that has died, so that its holders can come back."""
        self._locks.close()

    def _is_taken(self, key: int) -> bool:
        whole = key & ~_INSTANCE_MASK
        if key == whole:
            return any(other & ~_INSTANCE_MASK == whole for other in self._taken)
        return key in self._taken or whole in self._taken


def key_of(account: Account) -> int:
    """Return the key of the lock for a GPU or a MIG GPU instance."""
    device = account.devices[0]
    instance = mig_instance_ids(device)[0] if isinstance(device, MigDevice) else -1
    return key_of_uuid(account.gpu.uuid) | (instance + 1) & _INSTANCE_MASK


def key_of_uuid(uuid: str) -> int:
    """Return the key for a device of which only the UUID is known, as before the first reading."""
    return zlib.crc32(uuid.encode()) << _INSTANCE_BITS
