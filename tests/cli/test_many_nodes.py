"""The commands with several servers, in a pipe."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.capacity.holders import Holders
from tests.double.machine import Error
from tests.harness import TIMEOUT_SECONDS, environment, eventually, first, refused, run
from tests.launcher import COMMAND


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def lines_of(result):
    assert result.returncode == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_show_lists_each_gpu_under_its_node_and_totals_by_user(lab, tmp_path):
    alpha, beta, gamma = (server.address for server in lab.servers.values())
    (hosts := tmp_path / "hosts").write_text(f"\ufeff{alpha}\r\n\r\n# Old\r\n{beta}\r\n{alpha}\r\n")
    lines = lines_of(run("show", "--server", f"@{hosts}", "--server", gamma))
    assert lines[0] == "3 nodes 7 GPUs, 4 free"
    assert [line for line in lines if " of " in line] == [
        f"alpha ({alpha}) 1 of 2 free",
        f"beta ({beta}) 3 of 4 free",
        f"gamma ({gamma}) 0 of 1 free",
    ]
    assert re.fullmatch(r"0 H100.* healthy #+\.+ 20.0/80.0 40% .* ada 20Gi", lines[4])
    assert lines[5].endswith(" free")
    assert sum("H100" in line for line in lines) == 7
    assert lines[-2:] == ["ada 2 60.0 GiB alpha, beta", "bo 1 10.0 GiB gamma"]

    shown = run("show", "--user", "bo", GPUSTAT_SERVER=lab.addresses)
    assert sum("H100" in line for line in lines_of(shown)) == 1
    assert "3 of 4 free" in shown.stdout  # A filter hides GPUs, but does not make them busy.
    assert shown.stdout.endswith(r"<img src=x>[red]\x1b]0;x\x07" + "\n")


def test_a_server_with_two_addresses_counts_once_and_names_its_lease(serve, socket_path):
    server = serve("--listen", "127.0.0.1:0", "--listen", f"unix:{socket_path}")
    with server.client.lease(holder="ada: train"):
        lines = lines_of(run("show", "--server", ",".join(server.addresses)))
    assert lines[0] == "1 node 4 GPUs, 3 free"
    assert sum(line.endswith("leased, ada: train") for line in lines) == 1


def test_a_dead_frozen_or_driverless_node_gets_one_line_with_the_cause(lab, closed_port):
    lab.machines["alpha"].break_calls(Error.DRIVER_NOT_LOADED)
    first(lab.servers["alpha"].client.watch(), lambda snapshot: snapshot.error.code)
    beta, servers = lab.servers["beta"], f"{lab.addresses},{closed_port}"
    with frozen(beta):
        for command in ("show", "queue", "fit"):
            result = run(command, "--server", servers)
            assert result.returncode == (1 if command == "fit" else 0)
            assert len(re.findall(r"DRIVER_NOT_LOADED: ", result.stdout)) == 1
            assert result.stdout.count(f"{beta.address} did not answer in time.") == 1
            assert result.stdout.count("Connection refused") == 1
            assert result.stdout.count("H100") == (command == "show")


@pytest.mark.parametrize("command", ["show", "queue", "fit", "events"])
def test_the_status_is_3_only_if_no_node_answers(simulated, closed_port, socket_path, command):
    assert run(command, "--server", f"{closed_port},unix:{socket_path}").returncode == 3
    result = run(command, "--json", "--server", f"{simulated.address},{closed_port}")
    good, bad = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, good["server"], "error" in good) == (0, simulated.address, False)
    assert (bad.keys(), bad["error"]["status"]) == ({"server", "error"}, "UNAVAILABLE")


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ([], "alpha"),
        (["--spread"], "beta"),
        (["--gpus", "2"], "beta"),
        (["--memory", "30GiB"], "beta"),
        (["--memory", "65GiB"], "gamma"),
    ],
)
def test_fit_names_the_best_node(lab, options, best):
    heading = lines_of(run("fit", "--server", lab.addresses, *options))[0]
    assert heading.startswith(f"Fits on {best} ({lab.servers[best].address}): GPU-")


def test_fit_says_why_no_node_fits(lab):
    result = run("fit", "--server", lab.addresses, "--gpus", "4")
    assert result.returncode == 1
    assert result.stdout.startswith("Does not fit on any node now.")
    assert re.search(r"beta .* no +3 of 4 would do; 1 BUSY", result.stdout)


def test_queue_and_events_name_each_node(lab, closed_port):
    alpha, beta, _gamma = lab.servers.values()
    lab.machines["beta"].raise_xid(lab.machines["beta"].gpus[3], 13)
    eventually(lambda: beta.client.events().events)
    with alpha.client.lease(holder="first"), Holders(alpha.address) as holders:
        holders.waiting()
        queue = "\n".join(lines_of(run("queue", "--server", lab.addresses)))
        events = run("events", "--server", f"{lab.addresses},{closed_port}")
    assert re.search(r"(?s)^alpha .*1 whole \S+ first.*Waiter\n1 .*\nbeta [^\n]*No lease", queue)
    assert [line.split()[2:6] for line in lines_of(events)] == [
        ["beta", "GPU", "3", "XID_13"],
        ["alpha", "GPU", "1", "LEASE_GRANTED"],
    ]
    assert f"The events of {closed_port} are missing." in events.stderr


@pytest.mark.parametrize("options", [["--json"], []], ids=["json", "tables"])
def test_piped_watch_follows_a_node_that_stops_and_returns(lab, options):
    command = [COMMAND, "watch", *options, "--interval", "0.2", "--server", lab.addresses]
    address = lab.servers["beta"].address
    is_up = f'{{"server":"{address}","snapshot":' if options else f"beta ({address})  3 of 4"
    is_down = f'{{"server":"{address}","error":' if options else "3 nodes, 1 unavailable"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as watch:
        try:
            first(watch.stdout, lambda line: line.startswith(is_up))
            lab.servers["beta"].stop()
            first(watch.stdout, lambda line: line.startswith(is_down))
            lab.start("beta")
            first(watch.stdout, lambda line: line.startswith(is_up))
            watch.stdout.close()
            assert (watch.wait(TIMEOUT_SECONDS), watch.stderr.read()) == (0, "")
        finally:
            watch.kill()


@pytest.mark.parametrize(("arguments", "status"), [(["run", "true"], 125), (["config"], 2)])
def test_commands_for_one_node_refuse_several(closed_port, socket_path, arguments, status):
    line = refused(*arguments, status=status, GPUSTAT_SERVER=f"{closed_port},unix:{socket_path}")
    assert line.startswith(f"`{arguments[0]}` works on one node, but 2 servers are given.")


def test_a_bad_line_of_a_hosts_file_is_named(tmp_path):
    (hosts := tmp_path / "hosts").write_text("127.0.0.1:0\n\nnode 2\n")
    assert f"{hosts}, line 3: 'node 2' is not" in refused("show", "--server", f"@{hosts}")
