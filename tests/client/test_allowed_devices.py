"""Which of a server's devices a caller may use, by its variables and its own view of the driver."""

import pytest

from gpustat_client import GpuStatsError, NeverFitsError, UnavailableError, _local_gpus
from gpustat_client._allowed_devices import narrow_selectors
from gpustat_client._local_gpus import list_local_gpus
from tests.double.machine import Error, Machine, Mig, uuid_of

CUDA, SLURM, NVIDIA = "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "NVIDIA_VISIBLE_DEVICES"


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The driver as this process sees it. It starts with the same four GPUs as the server's."""
    view = Machine(tmp_path / "here")
    view.save()
    for name, value in view.environment.items():
        monkeypatch.setenv(name, value)
    return view


@pytest.fixture
def allowed(monkeypatch):
    """A function that returns the selectors that are left, with some variables set."""

    def narrow(server, variables=None, devices=(), count=1):
        with monkeypatch.context() as patch:
            for name, value in (variables or {}).items():
                patch.setenv(name, value)
            return list(narrow_selectors(devices, server.client, count))

    return narrow


def test_the_local_listing_has_the_identity_of_each_gpu_that_can_be_opened(here):
    here.gpus[3].enable_mig({2: Mig(uuid_of(7, "MIG"), instance=(5, 1))})
    here.break_calls(Error.NO_PERMISSION, here.gpus[0])
    here.break_calls(Error.GPU_IS_LOST, here.gpus[1])
    listing = list_local_gpus()
    assert listing.driver_version == here.driver_version
    assert [(gpu.index, gpu.uuid, gpu.name, gpu.pci_bus_id) for gpu in listing.gpus] == [
        (0, "", "", ""),
        (1, uuid_of(2), here.gpus[2].name, here.gpus[2].pci_bus_id),
        (2, uuid_of(3), here.gpus[3].name, here.gpus[3].pci_bus_id),
    ]
    (mig,) = listing.gpus[2].mig_devices
    assert (mig.uuid, mig.gpu_instance_id, mig.compute_instance_id) == (uuid_of(7, "MIG"), 5, 1)


@pytest.mark.parametrize("fault", ["crash", "wedge", Error.DRIVER_NOT_LOADED])
def test_a_driver_that_fails_or_hangs_gives_no_listing(here, monkeypatch, fault):
    monkeypatch.setattr(_local_gpus, "TIMEOUT_SECONDS", 0.5)
    here.break_calls(fault, function="Init")
    assert list_local_gpus() is None


def test_indices_count_the_gpus_that_the_caller_can_open(here, serve, allowed):
    server = serve()
    assert allowed(server) == []
    assert allowed(server, devices=["1"]) == ["1"]
    assert allowed(server, {SLURM: "7"}) == [uuid_of(number) for number in range(4)]
    assert allowed(server, {CUDA: "3,1,9,0"}) == [uuid_of(1), uuid_of(3)]
    with here.broken(Error.NO_PERMISSION, here.gpus[0]):
        assert allowed(server, {CUDA: "0", SLURM: "7"}) == [uuid_of(1)]
    del here.gpus[:2]
    here.save()
    assert allowed(server) == [uuid_of(2), uuid_of(3)]
    assert allowed(server, {CUDA: "0", SLURM: "7"}) == [uuid_of(2)]
    with pytest.raises(NeverFitsError, match="the driver allows here is asked for"):
        allowed(server, devices=["0"])


def test_a_driver_that_shows_no_gpu_allows_none(here, serve, allowed):
    server = serve()
    for function in ("Init", "Handle"):
        with here.broken(Error.NO_PERMISSION, function=function), pytest.raises(NeverFitsError):
            allowed(server)
    here.gpus.clear()
    here.save()
    for variables in ({}, {CUDA: "0"}):
        with pytest.raises(NeverFitsError, match="allows here is served by this server"):
            allowed(server, variables)


def test_a_lost_gpu_stays_allowed_only_where_it_is_certain_to_be_the_callers(
    here, machine, serve, allowed
):
    (server := serve()).fresh()
    for view in (here, machine):
        view.break_calls(Error.GPU_IS_LOST, view.gpus[1])
    assert allowed(server, count=4) == []
    assert allowed(server, devices=["1"]) == ["1"]
    assert allowed(server, {CUDA: "1"}) == [uuid_of(1)]
    assert allowed(server, {CUDA: f"{uuid_of(1)},{uuid_of(2)}"}) == [uuid_of(1), uuid_of(2)]
    with pytest.raises(NeverFitsError):
        allowed(server, {CUDA: "0"}, devices=["1"])
    job = {CUDA: "0,1", SLURM: "7"}
    assert allowed(server, job) == [uuid_of(0)]
    with pytest.raises(UnavailableError, match=r"cannot be read here \(GPU_LOST\)"):
        allowed(server, job, count=2)
    del here.gpus[0]
    here.save()
    assert allowed(server) == [uuid_of(2), uuid_of(3)]
    with pytest.raises(UnavailableError, match="GPU_LOST"):
        allowed(server, {CUDA: "0"})


def test_a_job_gets_only_its_own_mig_device(here, machine, serve, allowed):
    theirs, ours = Mig(uuid_of(1, "MIG"), instance=(1, 0)), Mig(uuid_of(2, "MIG"), instance=(2, 0))
    machine.gpus[0].enable_mig({0: theirs, 1: ours})
    del here.gpus[1:]
    here.gpus[0].enable_mig({1: ours})
    here.save()
    server = serve()
    for variables in ({}, {CUDA: "0"}, {CUDA: ours.uuid}):
        assert allowed(server, variables) == [ours.uuid]


def test_without_nvml_indices_are_the_servers_except_in_an_allocation(here, serve, allowed):
    server = serve(CUDA_VISIBLE_DEVICES="1,2")
    here.uninstall()
    assert allowed(server) == []
    assert allowed(server, {CUDA: "0,2"}) == allowed(server, {CUDA: "2", NVIDIA: "all"})
    assert allowed(server, {CUDA: "0,2"}) == [uuid_of(2)]
    assert allowed(server, {CUDA: uuid_of(1), SLURM: "7"}) == [uuid_of(1)]
    for variables, words in [
        ({CUDA: "1", SLURM: "7"}, "Slurm job"),
        ({SLURM: "7"}, "Slurm job"),
        ({CUDA: "1", NVIDIA: "2,3"}, "container"),
    ]:
        with pytest.raises(GpuStatsError, match=f"NVML cannot be read here, .* of this {words}"):
            allowed(server, variables)


def test_an_outage_is_an_error_and_no_reason_to_fall_back(here, machine, serve, allowed):
    server = serve("--interval", "1h")
    server.fresh()
    here.uninstall()
    with machine.broken(Error.DRIVER_NOT_LOADED), pytest.raises(UnavailableError):
        allowed(server, {CUDA: "0"})


def test_another_host_is_not_restricted_but_a_sandboxs_own_host_is(
    here, serve, allowed, monkeypatch
):
    server = serve()
    server.fresh()
    monkeypatch.setattr("gpustat_svc._base.proc.boot_id", lambda: "another")
    del here.gpus[:3]
    here.save()
    assert allowed(server) == [uuid_of(3)]
    here.gpus[0].uuid = uuid_of(9)
    here.save()
    assert allowed(server) == allowed(server, {SLURM: "7"}) == []
    with pytest.raises(NeverFitsError):
        allowed(server, {CUDA: "0"})


def test_a_simulated_servers_indices_are_its_own(here, simulated, allowed):
    assert allowed(simulated, {SLURM: "7"}) == []
    assert allowed(simulated, {CUDA: "5", SLURM: "7"}) == [simulated.fresh().gpus[5].uuid]
