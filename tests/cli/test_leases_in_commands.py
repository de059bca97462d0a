"""Leases in `show`, `queue` and `events`, through real servers."""

import json
import os
import pwd
import re
import subprocess

from tests.cli.leased_nodes import squeezed
from tests.cli.leased_server import leased_server
from tests.harness import TIMEOUT_SECONDS, environment, eventually, run
from tests.launcher import COMMAND


def output_of(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return "\n".join(squeezed(result.stdout))


def test_a_job_that_only_sleeps_is_its_users_and_idle(machine, serve, closed_port):
    address, user = serve(GPUSTAT_HOST_ROOT="/").address, pwd.getpwuid(os.getuid()).pw_name
    command = [COMMAND, "run", "--server", address, "--gpus", "4", "--", "sleep", "900"]
    wanted = ("--user", user, "--idle-for", "1s")
    with subprocess.Popen(command, env=environment(**machine.environment)) as job:
        try:
            eventually(lambda: output_of("show", "--server", address, *wanted).count("leased") == 4)
            one = output_of("show", "--server", address, *wanted)
            many = output_of("show", "--server", f"{address},{closed_port}", *wanted)
            data = json.loads(output_of("show", "--server", address, "--json", *wanted))
            others = [
                output_of("show", "--server", address, *options)
                for options in (("--user", "nobody else"), ("--idle-for", "1h"))
            ]
        finally:
            job.terminate()
            job.wait(TIMEOUT_SECONDS)
    assert len(re.findall(rf"whole 0 MiB {user}: sleep \({job.pid}\), idle \d+s", one)) == 4
    assert f"\n{user} 4 320.0 GiB " in many
    assert len(re.findall(rf" {user} whole \d+s \d+s {user}: sleep", many)) == 4
    assert [gpu["sharing"]["tenants"][0]["user"] for gpu in data["snapshot"]["gpus"]] == [user] * 4
    assert all(output.endswith("No GPU matches.") for output in others)


def test_each_command_marks_an_overrun_an_intruder_and_a_lingering_lease(
    machine, serve, closed_port
):
    with leased_server(machine, serve) as server:
        one, queue, events = (
            output_of(command, "--server", server.address)
            for command in ("show", "queue", "events")
        )
        many = output_of("show", "--server", f"{server.address},{closed_port}")
    overrun, lingering = "greedy, overrun by 32,768 MiB\n", r"lingering \([45]\dm left\)"
    assert re.search(rf"leased, overrun\n1 .*leased, intruder\n2 .*leased, {lingering}\n", one)
    assert one.endswith("train (intruder)")
    for output in (one, queue):
        assert overrun in output
        assert re.search(f"scheduler, {lingering}\n", output)
    assert re.search(
        rf"overrun, leased, bo 52Gi\n.*intruder, leased, bo 5Gi, sweep\n.*{lingering}", many
    )
    assert many.endswith("ada 1 80.0 GiB alpha\nbo 2 57.0 GiB alpha\ncy 1 8.0 GiB alpha")
    assert re.search(r"GPU 0 LEASE_OVERRUN greedy .* Under the lease: train .*user bo", events)
    assert re.search(r"GPU 1 LEASE_INTRUDED .*train .*user bo.* the lease: 5,120 MiB", events)

    assert "3 GB10 healthy host 20.0/120.0" in one
    assert re.search(r"GPU 3 uses the host's memory. Available to lease: [\d,]+ MiB", one)
    assert re.search(r"3 GB10 healthy host 20.0/120.0 .* free, \d+Gi to lease", many)
