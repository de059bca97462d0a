import itertools
import os
import signal
import socket
import tempfile
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

from gpustat_svc.agent.driver import table
from tests.double.machine import Machine
from tests.prerequisites import lacking, program
from tests.sharing.kubelet import Kubelet
from tests.sources.virtual_node import Driver, running

pytest.register_assert_rewrite("tests.harness")

from tests.extender.cluster import Cluster  # noqa: E402
from tests.extender.control_plane import PROGRAMS, ControlPlane  # noqa: E402
from tests.harness import Server  # noqa: E402
from tests.lab import Lab  # noqa: E402
from tests.tmux import Tmux  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background jobs ignore SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
_is_first_test = True


def pytest_runtest_setup(item):
    # The control plane's tests run in one process, and take longer than all others together take
    # in the rest. So those give way to them. A process only ever gets that group as its first work.
    global _is_first_test
    if _is_first_test and not item.get_closest_marker("xdist_group"):
        os.nice(5)
    _is_first_test = False


@pytest.fixture
def machine(tmp_path):
    """Four idle, healthy GPUs."""
    return Machine(tmp_path / "machine")


@pytest.fixture
def serve(machine, tmp_path):
    """Starts servers on `machine` as it then is. Keyword arguments are environment variables."""
    servers = []
    numbers = itertools.count()

    def start(*arguments, **variables):
        machine.save()
        variables = {
            "GPUSTAT_HOST_ROOT": str(machine.directory),
            "GPUSTAT_LEASE_GRACE": "0",
            **machine.environment,
            **variables,
        }
        servers.append(Server(tmp_path / f"server{next(numbers)}.log", *arguments, **variables))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
        print(server.log)  # Shown if the test failed.
    for server in servers:
        assert "Traceback" not in server.log or getattr(server, "may_log_traceback", False)


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """One simulated node, shared by the tests that change nothing on it."""
    server = Server(
        tmp_path_factory.mktemp("simulated") / "server.log", "--simulate", "--lease-grace", 0
    )
    yield server
    assert server.stop() == 0
    assert "Traceback" not in server.log


@pytest.fixture
async def driver():
    """Eight quick, idle GPUs, for tests that are marked with VIRTUAL_TIME."""
    return Driver()


@pytest.fixture
async def start_node(driver, tmp_path):
    """Starts a pipeline on `driver`. Unless it is `unwatched`, each poll is published."""
    async with AsyncExitStack() as stack:

        async def start_node(*, unwatched=False, **settings):
            pipeline = await stack.enter_async_context(running(driver, tmp_path, **settings))
            if not unwatched:
                interval = settings.get("interval", 1)
                stack.enter_context(pipeline.poller.at_least_every(interval, table.MEMORY))
            return pipeline

        yield start_node


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as started:
        yield started


@pytest.fixture
def socket_path():
    """A path for a Unix socket. pytest's own temporary paths are too long for one."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory) / "gpustat.sock"


@pytest.fixture
def tmux(socket_path):
    yield (terminal := Tmux(socket_path.with_name("tmux")))
    terminal("kill-server", check=False)


@pytest.fixture
def closed_port():
    """An address that refuses connections. It is bound, so that no other test can take it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture
def silent_port():
    """An address that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def kubelet(socket_path):
    """A stand-in kubelet that advertises nothing yet. Pass its path to `--kubelet-socket`."""
    with closing(Kubelet(socket_path.with_name("kubelet.sock"))) as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def corpus():
    if "GPUSTAT_TEST_CORPUS" not in os.environ:
        lacking("GPUSTAT_TEST_CORPUS does not name a folder of captures from real machines.")
    return Path(os.environ["GPUSTAT_TEST_CORPUS"])


@pytest.fixture(scope="session")
def grpcurl():
    return program("grpcurl")


@pytest.fixture(scope="session")
def promtool():
    return program("promtool")


@pytest.fixture(scope="session")
def prometheus():
    return program("prometheus")


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    """With the chart installed. Its tests are of one xdist group, so that only one is started."""
    for name in PROGRAMS:
        program(name)
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane.start()


@pytest.fixture
def cluster(control_plane):
    """An empty cluster on the shared control plane."""
    with Cluster(control_plane) as cluster:
        yield cluster
