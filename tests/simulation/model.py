"""A node that knows the truth: which cards are broken, who was told so, and who uses what.

It shares no code with the product's rules. Times are those of the virtual event loop.
"""

import asyncio
import itertools
import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.clocks import GivenClock
from tests.double.machine import FIRST_PID, GIB

CAPACITY_GIB, MIG_GIB, WATTS, LINK_COUNT = 80, 40, 100, 18
NEVER = math.inf
# The driver shows these faults in its answers, for as long as they last.
SHOWN_BY_SAMPLES = ("ROW_REMAP_FAILED", "FABRIC_FAILED", "RECOVERY_REQUIRED", "GPU_LOST")


@dataclass(eq=False)
class Fault:
    """Something that is really wrong, and what evidence of it there is."""

    code: str
    began_at: float
    heard_at: dict = field(default_factory=dict)  # When NVML told each server.
    logged_at: float = NEVER
    shown_by: set = field(default_factory=set)  # The servers that have reported it.
    stored_at: float = NEVER  # By then, one of them had had ample time to write it to the disk.


@dataclass(eq=False)
class Card:
    uuid: str
    slot: int
    counter_started_at: float
    is_listed: bool = True  # NVML found it at the last boot.
    faults: list = field(default_factory=list)
    had_fault: bool = False  # It has had one since it was last seen to be healthy.
    is_hung: bool = False
    odd_joules: deque = field(default_factory=deque)  # The next answers of its energy counter.
    processes: dict = field(default_factory=dict)  # The GiB of each, by PID.
    promised: dict = field(default_factory=dict)  # The GiB of each lease or stranger, by PID.
    # The time of each change of `promised`, and the sum after it.
    promised_history: list = field(default_factory=lambda: [(-NEVER, 0)])
    devices: dict = field(default_factory=dict)  # The UUID of each PID's GPU or MIG device.
    is_mig: bool = False
    mig_changed_at: float = -NEVER

    @property
    def address(self):
        return f"0000:{0x18 + self.slot:02x}:00"

    @property
    def mig_uuids(self):
        return [f"MIG-{self.uuid[4:-1]}{instance}" for instance in "ab"]

    def offers(self, uuid):
        return uuid in (self.mig_uuids if self.is_mig else [self.uuid])

    def used_gib(self, uuid):
        return sum(gib for pid, gib in self.processes.items() if self.devices[pid] == uuid)

    def has(self, code):
        return any(fault.code == code for fault in self.faults)


class ModelNode:
    """One machine, drawn from a seed, with the servers that run on it."""

    def __init__(self, seed, directory):
        self.rng = rng = random.Random(seed)
        self.directory = directory
        self.clock = WallClock()
        self.counts = Counter()
        self.history = deque(maxlen=40)
        self.violation = asyncio.get_running_loop().create_future()
        self.tasks = set()

        self.cards = [self.new_card(slot) for slot in range(rng.choice([1, 2, 2, 3, 4]))]
        self.has_persistence = rng.random() < 0.7
        self.has_log = rng.random() < 0.7
        self.has_switches = len(self.cards) > 1 and rng.random() < 0.5
        self.has_one_lock = rng.random() < 0.5
        # Each server's interval, and the slots that it may not see.
        slots = range(len(self.cards))
        self.setups = [
            (rng.choice([1, 2, 5]), set(rng.sample(slots, rng.choice([0, 0, len(slots) // 2]))))
            for _ in range(rng.choice([1, 1, 2]))
        ]
        self.servers = [None] * len(self.setups)

        self.faults = []  # Those of the node itself.
        self.had_fault = False
        self.log = []  # The kernel's lines in this boot.
        self.log_grew = asyncio.Event()
        self.seconds = {}  # How long each slow sampler takes.
        self.slow_until = {}
        self.lock = asyncio.Lock()
        self.crashes = set()
        self.disk_refuses = set()  # Of "read" and "write".
        self.disk_failed_at = -NEVER
        self.waiters = []
        self.held, self.observed = [], []  # When each device was, as `usage.Stretch`.
        self._pids = itertools.count(FIRST_PID)
        self.is_disturbed = False

    @property
    def now(self):
        return self.clock.monotonic()

    @property
    def listed(self):
        return [card for card in self.cards if card.is_listed]

    @property
    def running(self):
        return [server for server in self.servers if server]

    def visible_to(self, server_number):
        _interval, hidden_slots = self.setups[server_number]
        return [card for card in self.cards if card.slot not in hidden_slots]

    def new_card(self, slot):
        uuid = f"GPU-{self.rng.getrandbits(32):08x}-0000-4000-8000-{slot:012x}"
        return Card(uuid, slot, self.now - 1000)

    def new_pid(self):
        return next(self._pids)

    def note(self, what, card=None):
        self.history.append(f"{self.now:10.3f} s  {what}" + (f", slot {card.slot}" if card else ""))

    def spawn(self, coroutine):
        """Run something alongside. If it raises, that ends the simulation."""

        def on_done(task):
            self.tasks.discard(task)
            if not task.cancelled() and task.exception() and not self.violation.done():
                self.violation.set_exception(task.exception())

        self.tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(on_done)
        return task

    def add_fault(self, card, code):
        owner = card or self
        owner.faults.append(fault := Fault(code, self.now))
        owner.had_fault = True
        return fault

    def write_log(self, text):
        if self.has_log:
            self.log.append(f"4,{len(self.log)},{round(self.now * 1e6)},-;{text}")
            self.log_grew.set()
            self.log_grew.clear()
        return self.now if self.has_log else NEVER

    def card_of(self, uuid):
        return next((card for card in self.cards if uuid in (card.uuid, *card.mig_uuids)), None)

    def promise(self, card, pid, gib, uuid=None):
        card.promised[pid], card.devices[pid] = gib, uuid or card.uuid
        if not gib:
            del card.promised[pid], card.devices[pid]
        card.promised_history.append((self.now, sum(card.promised.values())))

    def unload_idle_cards(self):
        """Without persistence mode, the driver shuts a card down when its last user leaves."""
        if not (self.has_persistence or any(server.has_worker for server in self.running)):
            for card in (card for card in self.cards if not card.processes):
                card.counter_started_at = self.now
                card.faults = [f for f in card.faults if f.code != "RECOVERY_REQUIRED"]

    def answer(self, sampler, card):
        """Return the values that a sampler gets from a card."""
        match sampler:
            case "handle":
                return {"uuid": card.uuid}
            case "identity":
                return {"name": "H100", "pci_bus_id": f"0000{card.address.upper()}.0"}
            case "memory":
                return {"memory": _memory(CAPACITY_GIB, sum(card.processes.values()))}
            case "mig_mode":
                return {"mig_enabled": card.is_mig}
            case "mig_devices" if card.is_mig:
                devices = [
                    {
                        "uuid": uuid,
                        "gpu_instance_id": n,
                        "memory": _memory(MIG_GIB, card.used_gib(uuid)),
                    }
                    for n, uuid in enumerate(card.mig_uuids)
                ]
                return {"mig_devices": devices}
            case "processes":
                processes = [
                    {
                        "pid": pid,
                        "used_bytes": gib * GIB,
                        "mig_uuid": card.devices[pid] * card.is_mig,
                    }
                    for pid, gib in card.processes.items()
                ]
                return {"processes": processes}
            case "utilization":
                return {"utilization.gpu_percent": 0}
            case "energy":
                joules = WATTS * (self.now - card.counter_started_at)
                odd = card.odd_joules.popleft() if card.odd_joules else None
                return {"power.energy_joules": joules if odd is None else odd}
            case "persistence_mode":
                return {"persistence_mode": self.has_persistence}
            case "recovery_action":
                return {"errors.recovery_action": int(card.has("RECOVERY_REQUIRED"))}
            case "remapped_rows":
                return {"errors.remapped_rows": {"failed": card.has("ROW_REMAP_FAILED")}}
            case "nvlink_state" if card.is_mig:
                return {"nvlink_up_count": 0}
            case "nvlink_state":
                return {"nvlink_up_count": 12 if card.has("NVLINK_DOWN") else LINK_COUNT}
            case "fabric" if self.has_switches:
                return {"fabric": {"state": 3, "status": 999 * card.has("FABRIC_FAILED")}}
        return {}


def _memory(total_gib, used_gib):
    return {"total_bytes": total_gib * GIB, "reserved_bytes": 0, "used_bytes": used_gib * GIB}


class WallClock(GivenClock):
    """The virtual clock, with a wall time that can jump."""

    offset = 0

    def time_ns(self):
        return super().time_ns() + self.offset * 10**9
