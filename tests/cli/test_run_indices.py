"""Tests `run --indices`, which gives the command its own indices of the GPUs, or refuses."""

import pytest

from tests.double.machine import Error, Machine, Mig, uuid_of
from tests.harness import refused


@pytest.fixture
def confined(tmp_path):
    """The driver as it is in a job or container that has the last three GPUs."""
    view = Machine(tmp_path / "job")
    del view.gpus[0]
    view.save()
    return view


def test_the_indices_are_the_commands_own_in_the_order_of_the_bus(serve, start_job, confined):
    server = serve()
    confined.gpus.reverse()  # NVML's order is not what CUDA goes by.
    confined.save()
    options = ("--indices", "--gpus", "2", "--devices", "1,2")
    job = start_job(server.address, *options, CUDA_DEVICE_ORDER="other", **confined.environment)
    assert job.variables == ["0,1", "PCI_BUS_ID"]
    assert [bool(gpu.sharing.tenants) for gpu in server.fresh().gpus] == [False, True, True, False]


def test_an_uncertain_index_is_refused_before_the_wait(serve, simulated, confined, tmp_path):
    def cause(address, **variables):
        arguments = ("run", "--server", address, "--indices", "true")
        line = refused(*arguments, status=125, **confined.environment, **variables)
        return line.removeprefix("--indices cannot tell how CUDA will number the GPUs: ")

    server, gpu = serve(), confined.gpus[1]
    assert cause(simulated.address).startswith("the server is simulated")
    with server.client.lease(gpu_count=4):
        (tmp_path / "control").touch()
        assert cause(server.address, CUDA_MPS_PIPE_DIRECTORY=str(tmp_path)).startswith("MPS")
        for function, error, words in [
            ("*", Error.GPU_IS_LOST, "GPU 1 here cannot be read"),
            ("PciInfo", Error.NOT_SUPPORTED, "GPU 1 here has no PCI bus ID"),
            ("MigMode", Error.UNKNOWN, "GPU 1 here may be in MIG mode"),
        ]:
            with confined.broken(error, gpu, function):
                assert cause(server.address).startswith(words)
        confined.uninstall()
        assert cause(server.address) == "the driver cannot be read here (NVML_NOT_FOUND)."


def test_the_indices_are_checked_again_after_the_wait(machine, serve, start_job):
    server = serve()
    with server.client.lease(devices=3):
        job = start_job(server.address, "--indices", "--devices", "3")
        job.line_with("waiting")
        machine.gpus[0].enable_mig({0: Mig(uuid_of(0, "MIG"))})
        machine.save()
    assert (job.wait(), job.output) == (125, "")
    assert job.lines[-1].endswith("GPU 0 here is in MIG mode.")
