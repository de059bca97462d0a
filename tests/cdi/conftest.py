import pytest

from tests.cdi.host import CdiHost
from tests.harness import run


@pytest.fixture
def host(machine):
    return CdiHost(machine)


@pytest.fixture
def run_local(machine):
    """Runs `doctor` or `inject` on the machine. Keyword arguments are environment variables."""

    def command(*arguments, **variables):
        machine.save()
        return run(*arguments, "--host-root", machine.directory, **machine.environment | variables)

    return command
