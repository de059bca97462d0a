"""How commands name a GPU that the driver does not list, and the faults of a node."""

import pytest

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.store.database import StateDatabase
from gpustat_svc.agent.store.records import Change, Fault, KnownGpu, Operation, node_key
from tests.double.machine import Error, numbered_gpu
from tests.harness import eventually, refused, run
from tests.health.snapshots import with_fatal_xid
from tests.state.databases import query

FAILED_START = "NVRM: GPU 0000:0a:00.0: RmInitAdapter failed! (0x22:0x56:894)"
SXID = "nvidia-nvswitch1: SXid (PCI:0000:c5:00.0): 20034, Fatal, Link 48 LTSSM Fault Up"


@pytest.fixture
def variables(machine):
    """The environment of a command on the machine, which has its own boot ID."""
    machine.reboot()
    return machine.environment | {"GPUSTAT_HOST_ROOT": str(machine.directory), "SUDO_USER": "alice"}


@pytest.fixture
def command(variables):
    """Runs a command on the machine, and returns the lines of its output."""

    def succeed(*arguments, **changes):
        result = run(*arguments, **variables | changes)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.splitlines()

    return succeed


@pytest.fixture
def serve_once(serve, variables):
    """Runs a server until it has stored what it sees."""

    def serve_and_stop(*arguments, **changes):
        server = serve(*arguments, **changes)
        server.sync_state()
        server.stop()

    return serve_and_stop


def store(machine, *records):
    changes = [Change(Operation.PUT, record) for record in records]
    StateDatabase(machine.state_dir, Clock()).write(changes)


def column(machine, table, name="uuid"):
    return {value for (value,) in query(machine.state_dir, f"SELECT {name} FROM {table}")}


@pytest.mark.parametrize("server_runs", [False, True])
@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("name", ["", "pod"])
def test_the_remembered_index_works_while_the_driver_is_down(
    machine, serve, serve_once, variables, name, reboots, server_runs
):
    serve_once(NODE_NAME=name)
    if reboots:
        machine.reboot()
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    if server_runs:
        serve(NODE_NAME=name).sync_state()
    result = run("cordon", 1, **variables)
    assert result.stdout == f"GPU 1 ({machine.gpus[1].uuid}): Cordoned by alice.\n"
    assert ("taken to be pod" in result.stderr) == bool(name and reboots)
    assert column(machine, "cordons") == {machine.gpus[1].uuid}


def test_the_remembered_index_works_without_the_servers_host_root(machine, serve_once):
    serve_once(NODE_NAME="pod")
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    assert machine.gpus[0].uuid in run("cordon", 0, **machine.environment).stdout


def test_the_host_root_tells_which_of_two_nodes_this_is(machine, serve_once, variables):
    serve_once(NODE_NAME="pod")
    store(machine, KnownGpu("GPU-other", 2**62, 0, "00000000:18:00.0", "other", "other-boot"))
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    result = run("cordon", 0, "--host-root", machine.directory, **machine.environment)
    assert machine.gpus[0].uuid in result.stdout
    machine.reboot()
    error = refused("cordon", 0, **variables)
    assert all(word in error for word in ("DRIVER_NOT_LOADED", "pod", "other", "set NODE_NAME"))
    assert machine.gpus[1].uuid in run("cordon", 1, **variables, NODE_NAME="pod").stdout


def test_another_nodes_index_in_a_home_directory_is_not_used(
    machine, serve_once, variables, tmp_path
):
    home = {"STATE_DIRECTORY": "", "XDG_STATE_HOME": str(tmp_path)}
    serve_once(NODE_NAME="other", **home)
    machine.reboot()
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    assert "set NODE_NAME" in refused(
        "cordon", 0, "--state-dir", tmp_path / "gpustat-svc", **variables | home
    )


def test_with_no_driver_and_no_record_the_error_says_so(machine, variables):
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    assert "(DRIVER_NOT_LOADED), and no server has stored" in refused("cordon", 0, **variables)


def test_after_a_reboot_an_index_means_the_gpu_that_has_it_now(machine, serve_once, command):
    serve_once()
    machine.reboot()
    del machine.gpus[0]
    machine.save()
    assert machine.gpus[0].uuid in command("cordon", 0)[0]
    serve_once()
    machine.reboot()
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    assert machine.gpus[0].uuid in command("uncordon", 0)[0]


@pytest.mark.parametrize("address", ["0000:c5:00.0", "00000000:C5:00.0", "c5:00.0", "C5:00"])
def test_an_address_names_only_this_nodes_faults_there(machine, serve_once, command, address):
    serve_once(NODE_NAME="pod")
    others = [node_key("other", "0000:c5:00"), node_key("pod", "0000:c6:00")]
    keys = [*others, node_key("pod", "0000:c5:00")]
    store(machine, *(Fault(key, 1, "SXID_20034", 1, "") for key in keys))
    assert command("clear-faults", address, address) == [
        "Node pod: alice cleared SXID_20034 at 0000:c5:00."
    ]
    assert column(machine, "faults") == set(others)
    assert query(machine.state_dir, "SELECT device, code FROM events")[-1] == (
        "pod",
        "FAULTS_CLEARED",
    )


def test_an_unclear_or_unknown_address_changes_nothing(machine, serve_once, variables):
    serve_once(NODE_NAME="pod")
    keys = {node_key("pod", address) for address in ("0000:c5:00", "0001:c5:00", "0001:18:00")}
    store(machine, *(Fault(key, 1, "SXID_20034", 1, "") for key in keys))
    for arguments, words in [
        (["clear-faults", "c5:00.0"], "could mean 0000:c5:00, 0001:c5:00. Give the PCI domain"),
        (["clear-faults", "18:00.0"], "Give the PCI domain"),
        (["clear-faults", "0000:c5:00.0", "c7:00.0"], "'c7:00.0' is not the index"),
        (["cordon", "0000:c5:00.0"], "is not the index, UUID or PCI bus ID of a GPU"),
    ]:
        assert words in refused(*arguments, **variables)
    assert column(machine, "faults") == keys


def test_a_card_that_is_still_there_is_not_forgotten(machine, serve, serve_once, command):
    serve_once()
    machine.reboot()
    assert "no stored faults" in command("clear-faults", 0)[0]
    with machine.broken(Error.GPU_IS_LOST, machine.gpus[0]):
        assert "no stored faults" in command("clear-faults", 0)[0]
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    serve().sync_state()
    assert "no stored faults" in command("clear-faults", 0)[0]
    assert len(column(machine, "gpus")) == 4


def test_a_replaced_card_does_not_make_its_address_or_index_ambiguous(machine, serve_once, command):
    serve_once()
    (host_and_boot,) = query(machine.state_dir, "SELECT DISTINCT hostname, boot_id FROM gpus")
    old, new = machine.gpus[1], numbered_gpu(9)
    new.pci_bus_id, machine.gpus[1] = old.pci_bus_id, new
    serve_once()
    # Version 0.2.0 keeps the record of the old card.
    store(machine, KnownGpu(old.uuid, 1, 1, old.pci_bus_id, *host_and_boot))
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    assert command("clear-faults", old.pci_bus_id, 1) == [
        f"GPU 1 ({new.uuid}): It has no stored faults."
    ]
    assert old.uuid in command("clear-faults", old.uuid)[0]


def node_codes(server):
    return [condition.code for condition in server.fresh().conditions]


def clearings(server):
    """Return the messages of the FAULTS_CLEARED events of the node that name the user."""
    events = [e for e in server.client.events().events if not (e.uuid or e.HasField("index"))]
    return [e.message for e in events if e.code == "FAULTS_CLEARED" and "alice" in e.message]


@pytest.mark.parametrize(
    ("line", "code", "address"),
    [(SXID, "SXID_20034", "0000:c5:00"), (FAILED_START, "GPU_MISSING", "0000:0a:00")],
    ids=["switch", "failed start"],
)
def test_a_fault_from_the_kernel_log_is_cleared_for_good(
    serve, command, tmp_path, line, code, address
):
    (log := tmp_path / "kmsg").touch()
    server = serve("--kernel-log", log, NODE_NAME="pod")
    server.sync_state()
    log.write_text(f"3,7,1,-;{line}\n")
    eventually(lambda: node_codes(server) == [code])
    server.sync_state()
    message = f"alice cleared {code} at {address}."
    assert command("clear-faults", f"{address}.0") == [f"Node pod: {message}"]
    eventually(lambda: not node_codes(server))
    assert clearings(server) == [message]
    server.stop()
    assert node_codes(serve("--kernel-log", log, NODE_NAME="pod")) == []


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("named_by", ["index", "uuid", "pci_bus_id"])
def test_a_missing_card_is_forgotten_for_good(
    machine, serve, serve_once, command, named_by, is_stored
):
    serve_once(NODE_NAME="pod")
    machine.reboot()
    gone = machine.gpus.pop()
    machine.save()
    if is_stored:
        server = serve(NODE_NAME="pod")
        assert node_codes(server) == ["GPU_MISSING"]
        server.sync_state()
    (line,) = command("clear-faults", getattr(gone, named_by, 3))
    assert line.startswith(f"GPU 3 ({gone.uuid}): alice cleared ")
    assert column(machine, "gpus") == {gpu.uuid for gpu in machine.gpus}
    if is_stored:
        eventually(lambda: not node_codes(server))
        server.stop()
    server = serve(NODE_NAME="pod")
    assert node_codes(server) == []
    assert clearings(server) == [line.partition(": ")[2]]


@pytest.mark.parametrize("reboots", [True, False])
def test_a_missing_cards_index_belongs_to_the_gpu_that_has_it_now(machine, serve, command, reboots):
    with_fatal_xid(machine, serve()).stop()
    if reboots:
        machine.reboot()
    gone = machine.gpus.pop(0)
    server = serve()
    assert node_codes(server) == ["GPU_MISSING"]
    server.sync_state()
    assert command("clear-faults", 0) == [
        f"GPU 0 ({machine.gpus[0].uuid}): It has no stored faults."
    ]
    server.sync_state()
    assert node_codes(server) == ["GPU_MISSING"]
    command("clear-faults", gone.uuid)
    eventually(lambda: not node_codes(server))


def test_forgetting_a_card_does_not_bring_back_the_one_that_it_replaced(
    machine, serve, serve_once, command
):
    serve_once(NODE_NAME="pod")
    gone = machine.gpus.pop()
    # Version 0.2.0 keeps the record of a card that was replaced.
    store(machine, KnownGpu("GPU-replaced", 1, 3, gone.pci_bus_id, "pod", "an earlier boot"))
    machine.reboot()
    serve_once(NODE_NAME="pod")
    assert gone.uuid in command("clear-faults", gone.pci_bus_id)[0]
    assert node_codes(serve(NODE_NAME="pod")) == []
