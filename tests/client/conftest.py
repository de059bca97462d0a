import pytest


@pytest.fixture(autouse=True)
def no_allocation(monkeypatch):
    """Keeps the GPUs and the job of whoever runs the tests from limiting `acquire`."""
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start(machine, serve, socket_path, monkeypatch):
    """A function that starts a server with one GPU, always at the same address."""
    del machine.gpus[1:]
    for name, value in machine.environment.items():  # `acquire` reads the driver too.
        monkeypatch.setenv(name, value)
    return lambda *options: serve(
        "--listen", f"unix:{socket_path}", *options, GPUSTAT_HOST_ROOT="/"
    )
