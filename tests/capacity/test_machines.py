"""What is idle and available on desktops, WSL, a GH200 and a GB10, through a real server."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gpustat_svc._base import identity
from gpustat_svc.cluster.extender.budgets import empty_budget
from tests.capacity.holders import Holders, grant_of
from tests.double.machine import FIRST_PID, GIB, MIB, Error, Process, memory
from tests.harness import HTTP, eventually, fetch, missing, refused, run

BOTH_LISTS, DRAWS = ("Compute", "Graphics"), ("Graphics",)
NO_SIZE = 2**64 - 1
NEVER = ("FAILED_PRECONDITION", "NEVER_FITS")
UNLISTED, WORKING = "a process that the driver does not list", "shows only in its utilization"
GH200_BYTES, CACHE_BYTES, NODE = 96 * GIB, 20_000 * MIB, 4


@pytest.fixture
def gpu(machine):
    del machine.gpus[1:]
    return machine.gpus[0]


@pytest.fixture
def holders_of():
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(Holders(server.address))


def obstacle(machine, server):
    """Return why the GPU cannot be had whole as the machine now is, or "" if it is idle."""
    machine.save()
    eventually(lambda: missing(server.fresh().gpus[0]).get("processes.name") != "TIMED_OUT")
    (verdict,) = server.client.find_fit().verdicts
    assert server.fresh().gpus[0].sharing.idle == verdict.fits
    assert verdict.code == ("" if verdict.fits else "BUSY")
    return verdict.message


def available(machine, server):
    machine.save()
    return server.fresh().gpus[0].sharing.available_bytes


def use(gpu, unlisted, total=80 * GIB):
    """Have the GPU's processes use their memory, and this much more be in use."""
    listed = sum(process.used for process in gpu.processes if process.used != NO_SIZE)
    gpu.memory = memory(total, 0, listed + unlisted)


def run_own_process(machine, gpu, used):
    """Put this process on the GPU, and return what names it as the owner of a lease."""
    (machine.directory / "proc").mkdir(exist_ok=True)
    (machine.directory / f"proc/{os.getpid()}").symlink_to(f"/proc/{os.getpid()}")
    gpu.processes.append(Process(os.getpid(), used))
    return identity.process_ref(os.getpid())


def reading_across(change, machine, serve):
    """Return the GPU as read if it changes between the samples of its memory and its processes."""
    machine.count_calls()
    server = serve("--interval", "1h")
    server.fresh()
    machine.take_calls()
    with ThreadPoolExecutor() as pool:
        with machine.broken("hang", machine.gpus[0], "MigMode"):
            reading = pool.submit(server.fresh)
            eventually(lambda: machine.take_calls()["MigMode"])
            change()
        return reading.result().gpus[0]


def test_a_desktop_is_idle_until_a_job_runs_beside_it(machine, gpu, serve):
    machine.add_process(gpu, "kwin_wayland", used=25 * MIB, lists=BOTH_LISTS)
    use(gpu, 259 * MIB)
    server = serve()
    assert obstacle(machine, server) == ""
    assert run("run", "--server", server.address, "--", "echo", "ran").stdout == "ran\n"
    machine.add_process(gpu, "chromium", used=183 * MIB, lists=BOTH_LISTS)
    use(gpu, 259 * MIB)
    assert obstacle(machine, server) == ""
    assert [(p.graphics, p.graphics_only) for p in server.fresh().gpus[0].processes] == [
        (True, False)
    ] * 2
    assert available(machine, server) == 80 * GIB - (25 + 183 + 259) * MIB

    for name, used, lists in [
        ("kwin_wayland", 6 * GIB, BOTH_LISTS),
        ("render", 6 * GIB, DRAWS),
        ("python3", 90 * MIB, DRAWS),
        ("a.out", 90 * MIB, ("Compute",)),
    ]:
        pid = machine.add_process(gpu, name, used=used, lists=lists)
        use(gpu, 259 * MIB)
        assert f"{name} (PID {pid})" in obstacle(machine, server)
        gpu.processes.pop()
    use(gpu, 6 * GIB)
    assert UNLISTED in obstacle(machine, server)
    use(gpu, 600 * MIB)
    gpu.utilization = (95, 20)
    assert WORKING in obstacle(machine, server)


@pytest.mark.parametrize(
    ("path", "text"),
    [("dev/dxg", ""), ("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n")],
)
def test_wsl_is_idle_beside_windows_but_not_beside_a_job(machine, gpu, serve, path, text):
    machine.write_file(path, text)
    machine.add_process(gpu, "Xwayland", used=NO_SIZE, lists=DRAWS)
    use(gpu, 900 * MIB)
    server = serve()
    assert obstacle(machine, server) == ""
    use(gpu, 6 * GIB)
    assert "a process whose memory the driver does not report" in obstacle(machine, server)
    assert available(machine, server) == 74 * GIB
    use(gpu, 900 * MIB)
    gpu.utilization = (95, 20)
    assert WORKING in obstacle(machine, server)
    gpu.utilization = (0, 0)
    machine.add_process(gpu, "python3", used=NO_SIZE, lists=DRAWS)
    assert "python3" in obstacle(machine, server)


def test_idle_memory_replaces_the_default(machine, gpu, serve):
    use(gpu, 2880 * MIB)
    lenient, strict = serve("--idle-memory", "3GiB"), serve(GPUSTAT_IDLE_MEMORY="0")
    assert obstacle(machine, lenient) == ""
    use(gpu, MIB)
    assert UNLISTED in obstacle(machine, strict)
    use(gpu, 0)
    assert obstacle(machine, strict) == ""
    for size in ("512", "-1GiB", ""):
        assert "is not a size with a unit" in refused("serve", f"--idle-memory={size}")


@pytest.fixture
def gh200(machine, gpu):
    gpu.name, gpu.own_numa_node = "NVIDIA GH200 120GB", NODE
    use(gpu, CACHE_BYTES, GH200_BYTES)
    write_cache(machine, CACHE_BYTES)
    return gpu


def write_cache(machine, size, **others):
    sizes = {"MemTotal": 95 * GIB, "Active(file)": size // 4, "Inactive(file)": 3 * size // 4}
    machine.write_meminfo(sizes | others, NODE)


def test_a_gh200s_file_cache_is_available_and_hides_no_job(machine, gh200, serve, holders_of):
    server = serve()
    assert obstacle(machine, server) == ""
    served = server.fresh().gpus[0]
    assert served.memory.used_bytes == served.unified_memory.file_cache_bytes == CACHE_BYTES
    assert (served.sharing.available_bytes, served.sharing.unattributed_bytes) == (GH200_BYTES, 0)
    holders = holders_of(server)
    holders.granted(90 * GIB).cancel()

    # The driver's figure of free memory is what this filter goes by, and no lease is in its way.
    waiter = holders.waiting(GIB, filter={"min_free_bytes": 90 * GIB})
    assert eventually(lambda: available(machine, server) == GH200_BYTES)
    waiter.cancel()

    write_cache(machine, CACHE_BYTES - 6 * GIB)  # A job has taken the place of some cache.
    assert UNLISTED in obstacle(machine, server)
    assert available(machine, server) == GH200_BYTES - 6 * GIB
    write_cache(machine, CACHE_BYTES, Dirty=GIB, Writeback=GIB)
    assert available(machine, server) == GH200_BYTES - 2 * GIB
    write_cache(machine, CACHE_BYTES)
    machine.add_process(gh200, "train", used=100 * MIB)
    assert "train" in obstacle(machine, server)
    assert available(machine, server) == GH200_BYTES - 100 * MIB


def test_a_process_that_evicts_cache_during_a_reading_hides_no_other(machine, gh200, serve):
    write_cache(machine, CACHE_BYTES - 6 * GIB)

    def allocate():
        write_cache(machine, CACHE_BYTES - 12 * GIB)
        machine.add_process(gh200, used=6 * GIB)

    read = reading_across(allocate, machine, serve)
    assert read.sharing.available_bytes == GH200_BYTES - 12 * GIB


def test_an_older_driver_cannot_free_the_cache(machine, gh200, serve, holders_of):
    machine.driver_version = "550.54.15"
    server = serve()
    assert obstacle(machine, server) == ""
    holders_of(server).waiting(90 * GIB)
    assert available(machine, server) == GH200_BYTES - CACHE_BYTES  # The waiter holds nothing back.


def test_cache_is_subtracted_only_from_a_readable_node_of_the_gpus_size(machine, gh200, serve):
    server, path = serve(), f"sys/devices/system/node/node{NODE}/meminfo"
    for damage, reason in [
        (lambda: write_cache(machine, CACHE_BYTES, MemTotal=480 * GIB), "UNSUPPORTED"),
        (lambda: machine.write_file(path, "Node 4 Active(file): -1 kB\n"), "FAILED"),
    ]:
        damage()
        assert UNLISTED in obstacle(machine, server)
        assert missing(server.fresh().gpus[0])["unified_memory"] == reason
        write_cache(machine, CACHE_BYTES)
        assert obstacle(machine, server) == ""


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("proc/driver/nvidia/params", 'ModifyDeviceFiles: 1\nCoherentGPUMemoryMode: "driver"\n'),
        (f"sys/devices/system/node/node{NODE}/cpulist", "0-71\n"),
    ],
)
def test_no_cache_is_subtracted_in_cdmm_mode_or_from_a_cpus_node(machine, gh200, serve, path, text):
    machine.write_file(path, text)
    server = serve()
    assert UNLISTED in obstacle(machine, server)
    assert not server.fresh().gpus[0].HasField("unified_memory")


def test_an_ordinary_gpu_is_asked_for_its_numa_node_once(machine, gpu, serve):
    gpu.name, gpu.memory = "NVIDIA GB100", Error.NOT_SUPPORTED
    machine.count_calls()
    server = serve()
    for _ in range(3):
        assert "unified_memory" not in missing(server.fresh().gpus[0])
    assert server.client.find_fit(GIB).verdicts[0].code == "MEMORY_UNKNOWN"
    assert machine.take_calls()["NumaNodeId"] == 1


@pytest.fixture
def gb10(machine, gpu):
    gpu.name, gpu.memory = "NVIDIA GB10", Error.NOT_SUPPORTED
    write_available(machine, 100)
    return gpu


def write_available(machine, gib):
    machine.write_meminfo({"MemTotal": 120 * GIB, "MemFree": GIB, "MemAvailable": gib * GIB})


def test_a_gb10_leases_the_hosts_available_memory(machine, gb10, serve, holders_of):
    server = serve(*HTTP)
    assert obstacle(machine, server) == ""
    command = ("run", "--memory", "1GiB", "--server", server.address, "--", "echo", "ran")
    assert run(*command).stdout == "ran\n"
    eventually(lambda: available(machine, server) == 100 * GIB)
    served = server.fresh().gpus[0]
    assert not served.HasField("memory")
    assert served.unified_memory.total_bytes == 120 * GIB
    assert served.sharing.unattributed_bytes == 20 * GIB
    assert "memory is unknown" in str(empty_budget(served, [served]).rejection)
    _status, metrics = fetch(f"http://{server.http_address}/metrics")
    assert float(re.search(r"^gpustat_available_bytes.* (.+)", metrics, re.M)[1]) == 100 * GIB
    assert "GB10" in run("show", "--server", server.address).stdout

    holders = holders_of(server)
    assert holders.refused(121 * GIB) == NEVER
    assert holders.refused(GIB, filter={"min_free_bytes": GIB}) == NEVER
    owner = run_own_process(machine, gb10, 30 * GIB)
    write_available(machine, 70)
    machine.save()
    holders.granted(40 * GIB, process=owner)
    eventually(lambda: available(machine, server) == 60 * GIB)  # The 30 GiB are charged once.


def test_memory_allocated_during_a_reading_of_a_gb10_is_not_available(machine, gb10, serve):
    def allocate():
        write_available(machine, 90)
        machine.add_process(gb10, used=10 * GIB)

    assert reading_across(allocate, machine, serve).sharing.available_bytes == 90 * GIB


def test_a_job_on_a_gb10_is_found_by_its_process_or_its_work(machine, gb10, serve, holders_of):
    server = serve()
    machine.add_process(gb10, "train", used=100 * MIB)
    assert "train" in obstacle(machine, server)
    gb10.processes, gb10.utilization = [], (95, 0)
    assert WORKING in obstacle(machine, server)
    holders = holders_of(server)
    waiter = holders.waiting()
    assert available(machine, server) == 100 * GIB  # No lease is in its way, so it holds nothing.
    gb10.utilization = (0, 0)
    machine.save()
    assert grant_of(waiter)


def test_a_waiter_on_a_gb10_holds_it_back_only_for_what_leases_will_free(
    machine, gb10, serve, holders_of
):
    server = serve()
    holders = holders_of(server)
    holder = holders.granted(40 * GIB)
    # The holder cannot be traced, and has taken memory for the GPU and for the CPU.
    gb10.processes, gb10.utilization = [Process(FIRST_PID, 40 * GIB)], (95, 0)
    write_available(machine, 50)
    holders.waiting(110 * GIB)  # The host's own programs leave only 100 GiB.
    assert available(machine, server) == 10 * GIB
    for size in (None, 100 * GIB):
        waiter = holders.waiting(size)
        assert server.fresh().gpus[0].sharing.held_back
        if not size:
            waiter.cancel()
            eventually(lambda: not server.fresh().gpus[0].sharing.held_back)
    gb10.processes = []
    write_available(machine, 100)
    machine.save()
    holder.cancel()
    assert grant_of(waiter)


def test_a_gb10s_leases_are_reclaimed_within_the_hosts_memory(machine, gb10, serve, holders_of):
    write_available(machine, 10)
    holders = holders_of(serve("--lease-grace", "60s"))
    assert holders.granted(90 * GIB, reclaim={"id": "a", "uuids": [gb10.uuid]})
    second = holders.refused(40 * GIB, reclaim={"id": "b", "uuids": [gb10.uuid]})
    assert second == ("ABORTED", "LEASE_LOST")


def test_a_gb10_whose_meminfo_is_damaged_is_waited_for(machine, gb10, serve, holders_of):
    machine.write_file("proc/meminfo", "MemTotal: 1 kB\nMemAvailable: 2 kB\n")
    waiter = holders_of(serve()).waiting(GIB)
    assert waiter.waiting.verdicts[0].code == "NO_READING"
    write_available(machine, 100)
    assert grant_of(waiter)


def test_a_gb10_uses_the_kernels_meminfo_but_none_mounted_over_it(machine, gb10, serve):
    server, meminfo = serve(), machine.directory / "proc/meminfo"
    meminfo.unlink()
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert server.fresh().gpus[0].unified_memory.total_bytes == host_bytes
    # As under LXCFS, the file is now on another file system than the rest of its /proc.
    meminfo.symlink_to("/proc/meminfo")
    meminfo.with_name("self").mkdir()
    assert server.client.find_fit(MIB).verdicts[0].code == "MEMORY_UNKNOWN"
