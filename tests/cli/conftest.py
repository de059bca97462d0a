import tempfile
from pathlib import Path

import pytest

from tests.cli.jobs import RunningJob
from tests.cli.patches import wait_longer_for_snapshots


@pytest.fixture
def start_job(machine, tmp_path):
    """Starts jobs on `machine`, with a server's address. Other keywords are variables."""
    jobs = []

    def start(address, *options, name="train", patch=wait_longer_for_snapshots, **variables):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        options = ("--server", address, "--name", name, *options)
        jobs.append(RunningJob(directory, options, machine.environment | variables, patch))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.terminate()
        job.wait()
        print(*job.lines, sep="\n")  # Shown if the test failed.
    assert not any("Traceback" in line for job in jobs for line in job.lines)
