import pytest

from tests.harness import run
from tests.health.logs import Log


@pytest.fixture
def log(tmp_path, request):
    yield (log := Log(tmp_path / "kmsg", getattr(request, "param", "kmsg")))
    log.close()


@pytest.fixture
def watch(serve, log):
    """Starts servers on the log, and waits for their first reading."""

    def start(*arguments, **variables):
        server = serve("--kernel-log", log.path, "--interval", "1h", *arguments, **variables)
        server.fresh()
        return server

    return start


@pytest.fixture
def clear(machine, log):
    def clear_faults(device=0, path=log.path):
        options = ("--kernel-log", path, "--host-root", machine.directory)
        result = run("clear-faults", device, *options, **machine.environment)
        assert result.returncode == 0, result.stderr
        return result

    return clear_faults
