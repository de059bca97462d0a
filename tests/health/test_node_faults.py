"""Missing GPUs and failed NVSwitches, and the many machines on which none is."""

import pytest

from gpustat_svc.agent.health.kernel_messages import pci_address
from tests.double.machine import Error, numbered_gpu, uuid_of
from tests.harness import codes, eventually, run
from tests.health.snapshots import event_codes, node_faults, with_fatal_xid, xids

SWITCH = "nvidia-nvswitch1: SXid (PCI:0000:06:00.0):"
FAILED_START = "NVRM: GPU 0000:0a:00.0: RmInitAdapter failed! (0x22:0x56:894)"


def put_on_bus(machine, gpu, driver="nvidia", *, in_proc=True, in_dev=True, excluded=False):
    """Give the host the files that show a GPU, as far as a container or a job would see them."""
    root, name = machine.directory, f"{pci_address(gpu.pci_bus_id)}.0"
    (device := root / "sys/bus/pci/devices" / name).mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    if driver:
        (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    (root / "dev").mkdir(exist_ok=True)
    (root / "dev/nvidiactl").touch()
    if driver == "nvidia" and in_dev:
        (root / f"dev/nvidia{gpu.minor_number}").touch()
    if driver == "nvidia" and in_proc:
        (directory := root / "proc/driver/nvidia/gpus" / name).mkdir(parents=True)
        lines = (
            f"Device Minor: \t {gpu.minor_number}\nGPU Excluded:\t {'Yes' if excluded else 'No'}\n"
        )
        (directory / "information").write_text(lines)


@pytest.fixture
def absent(machine, serve):
    """The second of four GPUs, which a server has seen and NVML no longer lists."""
    machine.reboot()
    server = serve()
    server.sync_state()
    server.stop()
    return machine.gpus.pop(1)


def test_a_gpu_that_vanishes_in_a_reboot_is_missing_until_it_is_back(machine, serve):
    machine.reboot()
    with_fatal_xid(machine, serve()).stop()
    lost = machine.gpus.pop(0)
    for _ in range(2):
        machine.reboot()
        server = serve()
        snapshot = server.fresh()
        assert f"{lost.uuid} at 0000:18:00.0" in node_faults(snapshot)["GPU_MISSING"]
        assert [(gpu.index, codes(gpu)) for gpu in snapshot.gpus] == [(0, []), (1, []), (2, [])]
    assert server.client.find_fit(gpu_count=3).fits
    assert {(0, "XID_79"), (0, "GPU_MISSING")} <= set(event_codes(server))
    doctor = run("doctor", "--host-root", machine.directory, **machine.environment)
    assert (doctor.returncode, "error GPU_MISSING" in doctor.stdout) == (1, True)
    with machine.broken(Error.DRIVER_NOT_LOADED):
        outage = eventually(lambda: (s := next(server.client.watch())).error.code and s)
    assert list(node_faults(outage)) == ["GPU_MISSING"]
    machine.gpus.insert(0, lost)
    machine.save()
    eventually(lambda: not server.fresh().conditions)
    assert "no longer has GPU_MISSING" in str(server.client.events())


def test_the_only_gpu_is_missing_too(machine, serve, absent):
    machine.gpus.clear()
    machine.reboot()
    snapshot = next(serve().client.watch())
    assert (snapshot.error.code, absent.uuid in str(snapshot.conditions)) == ("NO_GPUS", True)


@pytest.mark.parametrize(
    ("on_bus", "variables", "is_missing"),
    [
        (None, {}, True),
        ({}, {}, True),
        ({"driver": None}, {}, True),
        ({"driver": "vfio-pci"}, {}, False),
        ({"driver": "vfio-pci"}, {"NVIDIA_VISIBLE_DEVICES": "all"}, False),
        ({"excluded": True}, {}, False),
        ({"in_dev": False}, {}, False),
        ({"in_proc": False}, {}, False),
        ({"in_dev": False}, {"NVIDIA_VISIBLE_DEVICES": "all"}, True),
        ({"in_dev": False}, {"NVIDIA_VISIBLE_DEVICES": "void"}, False),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "0,2,3"}, False),
        ({}, {"SLURM_JOB_ID": "7"}, False),
        (None, {"CUDA_VISIBLE_DEVICES": "0"}, False),
        (None, {"CUDA_VISIBLE_DEVICES": uuid_of(1)}, True),
    ],
    ids=str,
)
def test_only_a_gpu_that_this_server_should_have_is_missing(
    machine, serve, absent, on_bus, variables, is_missing
):
    for gpu in machine.gpus:
        put_on_bus(machine, gpu)
    if on_bus is not None:
        put_on_bus(machine, absent, **on_bus)
    server = serve(**variables)
    assert list(node_faults(server.fresh())) == ["GPU_MISSING"] * is_missing
    assert (absent.uuid in f"{server.client.events()}{server.client.config().health}") == is_missing


def test_without_sysfs_a_gpu_of_this_boot_is_taken_to_be_another_containers(machine, serve, absent):
    assert not serve().fresh().conditions
    machine.reboot()
    assert not serve(NVIDIA_VISIBLE_DEVICES="void").fresh().conditions
    assert absent.uuid in node_faults(serve().fresh())["GPU_MISSING"]
    assert not serve(CUDA_VISIBLE_DEVICES="0").fresh().conditions


def test_a_server_does_not_list_what_another_has_said_of_a_hidden_gpu(machine, serve, absent):
    machine.reboot()
    assert event_codes(serve()) == [(0, "GPU_MISSING")]
    assert event_codes(serve(CUDA_VISIBLE_DEVICES="0")) == []
    assert (0, "GPU_MISSING") in event_codes(serve(CUDA_VISIBLE_DEVICES=absent.uuid))


def test_a_lost_gpu_that_nvml_still_counts_is_not_missing_too(machine, watch, log):
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    log.raise_xid(79, 1)
    snapshot = watch().fresh()
    assert (codes(snapshot.gpus[1]), snapshot.conditions) == (["GPU_LOST"], [])


@pytest.mark.parametrize("change", ["swapped", "moved"])
def test_a_card_that_was_replaced_or_moved_is_not_missing(machine, serve, absent, change):
    machine.gpus.append(new := numbered_gpu(7))
    if change == "swapped":
        new.pci_bus_id = absent.pci_bus_id
    else:
        new.uuid = absent.uuid
    machine.reboot()
    assert not serve().fresh().conditions


def test_a_new_card_is_not_blamed_for_the_last_ones_lines_in_a_log_file(machine, watch, log):
    machine.reboot()
    server = watch()
    log.raise_xid(79, 1)
    eventually(lambda: codes(server.client.snapshot().gpus[1]) == ["XID_79"])
    server.stop()
    old, machine.gpus[1] = machine.gpus[1], numbered_gpu(7)
    machine.gpus[1].pci_bus_id = old.pci_bus_id
    machine.reboot()
    assert watch().fresh().summary.healthy_count == 4


@pytest.mark.parametrize("before_the_server", [True, False])
def test_a_gpu_that_failed_to_start_is_missing(machine, watch, log, before_the_server):
    listed = FAILED_START.replace("0a", "18")
    server = None if before_the_server else watch()
    log.write(log.record(listed), log.record(FAILED_START))
    server = server or watch()
    message = eventually(lambda: node_faults(server.client.snapshot()))["GPU_MISSING"]
    assert ("0000:0a:00.0" in message, "0000:18" in message) == (True, False)
    assert server.fresh().summary.healthy_count == 4
    assert not watch(CUDA_VISIBLE_DEVICES="0").fresh().conditions


def test_fewer_gpus_than_expected_are_a_fault_and_hidden_ones_count(machine, serve):
    server = serve("--expect-gpus", 4, "--no-state", CUDA_VISIBLE_DEVICES="0")
    assert not server.fresh().conditions
    machine.gpus.pop()
    machine.save()
    assert "lists 3 of the 4" in node_faults(server.fresh())["GPU_MISSING"]
    assert run("doctor", "--expect-gpus", 4, **machine.environment).returncode == 1
    assert run("doctor", "--expect-gpus", 2, **machine.environment).returncode == 0


def test_a_fatal_sxid_is_a_fault_of_the_node_until_a_reboot(machine, watch, log):
    machine.reboot()
    server = watch()
    words = ["12028, Non-fatal, Link 32", "20034, Fatal, Link 48 LTSSM", "20034, Severity 1"]
    log.write(*(log.record(f"{SWITCH} {each}") for each in words))
    snapshot = eventually(lambda: (s := server.client.snapshot()).conditions and s)
    assert (list(node_faults(snapshot)), snapshot.summary.healthy_count) == (["SXID_20034"], 4)
    events = server.client.events().events
    assert [event.code for event in events] == ["SXID_12028", "SXID_20034", "SXID_20034"]
    assert "clear-faults 0000:06:00.0" in events[1].remedy
    server.stop()
    server = watch()
    assert server.fresh().conditions == snapshot.conditions
    server.stop()
    machine.reboot()
    log.path.write_text("")
    assert not watch().fresh().conditions


def test_an_sxid_that_stops_the_fabric_stops_every_gpu(watch, log):
    server = watch()
    log.write(log.record(f"{SWITCH} 22003, Fatal, Link 2 Minion Halt"))
    snapshot = eventually(lambda: (s := server.client.snapshot()).conditions and s)
    assert [codes(gpu) for gpu in snapshot.gpus] == [["SXID_22003"]] * 4
    assert not server.client.find_fit().fits


def test_a_container_with_a_new_host_name_knows_what_the_last_one_did(machine, watch, log):
    machine.reboot()
    log.write(log.record(FAILED_START))
    watch(NODE_NAME="3f2a9c").stop()
    run("clear-faults", "0a:00.0", "--host-root", machine.directory, **machine.environment)
    log.write(log.record(f"{SWITCH} 20034, Fatal, Link 48"))
    server = watch(NODE_NAME="77b0de")
    assert list(node_faults(server.fresh())) == ["SXID_20034"]
    server.stop()
    machine.gpus.pop()
    machine.reboot()
    log.path.write_text("")
    assert list(node_faults(watch(NODE_NAME="node1").fresh())) == ["GPU_MISSING"]


@pytest.mark.parametrize(("name", "count"), [("other-host", 1), (None, 4)])
def test_other_cards_altogether_are_another_machine(machine, serve, absent, name, count):
    machine.gpus = [numbered_gpu(4 + number) for number in range(count)]
    machine.reboot()
    assert not serve(**{"NODE_NAME": name} if name else {}).fresh().conditions


def test_a_missing_gpu_stays_missing_beside_a_lost_one(machine, serve, absent):
    machine.reboot()
    serve().sync_state()
    machine.reboot()
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[0])
    message = node_faults(serve().fresh())["GPU_MISSING"]
    assert (absent.uuid in message, machine.gpus[0].uuid in message) == (True, False)


def test_a_neighbours_gpu_that_fails_is_not_this_containers_to_miss(machine, watch, log, absent):
    for gpu in (*machine.gpus, absent):
        put_on_bus(machine, gpu, in_dev=gpu is not absent)
    server = watch(NVIDIA_VISIBLE_DEVICES="void")
    log.write(log.line(79, 1), log.line(43))
    assert not eventually(lambda: xids(snapshot := server.fresh()) and snapshot).conditions


def test_a_jobs_own_numbering_and_clear_faults_reveal_no_hidden_gpu(machine, serve, absent):
    present, machine.gpus = machine.gpus, [absent]
    (in_job := serve(SLURM_JOB_ID="7")).sync_state()
    in_job.stop()
    machine.gpus = present
    machine.reboot()
    server = serve(CUDA_VISIBLE_DEVICES="0")
    assert not server.fresh().conditions
    server.sync_state()
    result = run("clear-faults", "19:00.0", "--host-root", machine.directory, **machine.environment)
    assert ("0000:19" in result.stdout, "0000:19" in str(server.client.events())) == (True, False)
