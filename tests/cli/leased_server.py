"""A server on the double with a lease in each state, for the tests of commands and of the page."""

from contextlib import contextmanager

from gpustat_svc._base import identity
from tests.capacity.holders import Holders
from tests.double.machine import GIB, Error, Gpu, memory
from tests.harness import eventually

ADA, BO, CY = 1000, 1001, 1002


@contextmanager
def leased_server(machine, serve):
    """Yield a server with an overrun, an intruder, a lingering lease, and a GB10, in that order."""
    (machine.directory / "etc").mkdir()
    accounts = (f"{name}:x:{uid}:1::/:\n" for name, uid in (("ada", ADA), ("bo", BO), ("cy", CY)))
    (machine.directory / "etc/passwd").write_text("".join(accounts))
    machine.gpus[3].name, machine.gpus[3].memory = "NVIDIA GB10", Error.NOT_SUPPORTED
    machine.write_meminfo({"MemTotal": 120 * GIB, "MemAvailable": 100 * GIB})
    # The owners are shells, which are on no GPU.
    ada, bo, cy = (machine.add_process(Gpu(""), "sh", uid) for uid in (ADA, BO, CY))
    server = serve(NODE_NAME="alpha")
    with Holders(server.address) as holders:

        def lease(index, size, holder, owner, **more):
            where = {"filter": {"devices": [str(index)]}, "process": identity.process_ref(owner)}
            return holders.granted(size, holder=holder, **where, **more)

        lease(0, 20 * GIB, "greedy", bo)
        lease(1, None, "sweep", ada)
        lease(2, 8 * GIB, "scheduler", cy, linger={"seconds": 3000}).cancel()
        for gpu, size in zip(machine.gpus, (52 * GIB, 5 * GIB), strict=False):
            pid = machine.add_process(gpu, "train", BO, used=size, sm_percent=50)
            stat = machine.directory / f"proc/{pid}/stat"
            stat.write_text(stat.read_text().replace(" S 0 ", f" S {bo} "))
            gpu.memory = memory(used=size)
        machine.save()
        eventually(lambda: _has_settled(server.fresh().gpus))
        yield server


def _has_settled(gpus):
    leases = [lease for gpu in gpus for lease in gpu.sharing.tenants]
    return (
        [lease.user for lease in leases] == ["bo", "ada", "cy"]
        and leases[0].used_bytes
        and any(process.intruder for process in gpus[1].processes)
        and leases[2].HasField("linger_end_time")
    )
