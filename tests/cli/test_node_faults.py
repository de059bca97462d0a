"""Faults of the node and the remedies of events, in the output of the commands."""

import json
import re

from gpustat_svc.cli.render.events import EventLines
from gpustat_svc.cli.render.screen import print_view
from gpustat_svc.cli.render.snapshot import SnapshotView
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.snapshot_pb2 import Snapshot
from tests.cli.test_terminal import ESCAPES, terminal
from tests.double.machine import Error
from tests.harness import eventually, first, run
from tests.lab import UNSAFE_NAME
from tests.node_faults import SXID, kernel_log, node_codes, raise_sxid


def test_show_has_the_fault_whatever_the_filter_is(serve):
    server = serve("--expect-gpus", 5)
    (fault,) = server.fresh().conditions
    for options in ([], ["--healthy"], ["--model", "none"], ["--user", "nobody"]):
        heading, line, *_rest = run("show", "--server", server.address, *options).stdout.split("\n")
        assert "GPU_MISSING" in heading
        assert line.startswith(f"Node GPU_MISSING: {fault.message} Since ")
        assert line.endswith(fault.remedy)
    printed = run("show", "--server", server.address, "--user", "nobody", "--json").stdout
    assert json.loads(printed)["snapshot"]["conditions"][0]["code"] == "GPU_MISSING"


def test_show_has_the_faults_of_many_nodes_and_those_in_an_outage(lab):
    beta = lab.machines["beta"]
    lab.restart("alpha", "--expect-gpus", 3)
    lab.restart("beta", *kernel_log(beta))
    beta.break_calls(Error.DRIVER_NOT_LOADED)
    raise_sxid(beta)
    first(lab.servers["beta"].client.watch(), lambda s: s.error.code and node_codes(s))
    for options, shown in (([], ""), (["--user", "bo"], "   1 of 3 shown")):
        output = run("show", "--server", lab.addresses, *options).stdout
        assert output.startswith(
            f"3 nodes, 1 unavailable, 2 with a fault   3 GPUs, 1 free{shown}\n"
        )
        assert re.search(r"\nalpha \S+  GPU_MISSING  1 of 2 free\nNode GPU_MISSING: ", output)
        assert re.search(rf"\nbeta \S+  {SXID}  DRIVER_NOT_LOADED: .*\nNode {SXID}: ", output)

    result = run("show", "--server", lab.servers["beta"].address)
    assert (result.returncode, result.stdout) == (3, "")
    fault, outage = result.stderr.splitlines()
    assert fault.startswith(f"gpustat-svc: Node {SXID}: ")
    assert outage.startswith("gpustat-svc: DRIVER_NOT_LOADED: ")


def test_doctor_lists_the_node_above_its_healthy_gpus(machine):
    machine.save()
    options = ("doctor", "--host-root", machine.directory, "--expect-gpus")
    assert not re.search(r"\n +Node ", run(*options, 4, **machine.environment).stdout)
    result = run(*options, 5, **machine.environment)
    assert re.search(r"\n  Node +faulty \(GPU_MISSING\)\n  GPU 0 +healthy\n", result.stdout)
    assert (result.returncode, result.stdout.splitlines()[-1][:7]) == (1, "1 error")


def test_events_has_remedies_on_the_same_line_only_in_a_pipe(machine, serve):
    server = serve()
    server.fresh()
    for gpu in machine.gpus[:2]:
        machine.raise_xid(gpu, 13)
    remedy = eventually(lambda: server.client.events().events[1:])[0].remedy
    lines = run("events", "--server", server.address).stdout.splitlines()
    assert [line.endswith(f". Remedy: {remedy}") for line in lines] == [True, True]
    with terminal("events", "--server", server.address, COLUMNS="400") as wait_for:
        _first, below, _second = ESCAPES.sub("", wait_for(r"GPU 1 .*\n")).splitlines()
    assert below.rstrip() == f"    Remedy: {remedy}"


def test_a_servers_words_stay_text(capsys):
    words = dict.fromkeys(("code", "message", "remedy"), UNSAFE_NAME)
    print_view(SnapshotView(Snapshot(conditions=[words])))
    print(EventLines().render([("", Event(**words))]))
    assert capsys.readouterr().out.count(r"<img src=x>[red]\x1b]0;x\x07") == 7
