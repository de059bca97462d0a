import pytest
from google.protobuf.json_format import Parse

from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse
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


@pytest.fixture
def doctor(run_local):
    """Runs `doctor --json`, checks its exit status, and returns its findings."""

    def findings(*options, **variables):
        result = run_local("doctor", "--json", *options, **variables)
        assert result.stderr == ""
        config = Parse(result.stdout, GetConfigResponse())
        found = [*config.server.findings, *config.cdi.findings]
        assert all(finding.fix and finding.subject for finding in found)
        assert result.returncode == any(finding.severity == SEVERITY_ERROR for finding in found)
        return found

    return findings
