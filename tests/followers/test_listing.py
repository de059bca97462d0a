"""`events` without --follow."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import grpc
import pytest

from gpustat_svc.agent.api.handlers import SERVICE
from gpustat_svc.v1.gpu_stats_pb2 import ListEventsRequest, ListEventsResponse
from tests.followers.patches import read_small_pages
from tests.harness import TIMEOUT_SECONDS, environment, eventually, refused, run
from tests.launcher import launch
from tests.state.databases import HOUR_NS, add_events


def last_words(output):
    return [line.split()[-1] for line in output.splitlines()]


def messages(result):
    return [event["message"] for event in json.loads(result.stdout).get("events", [])]


def test_pages_of_many_nodes_are_merged_by_time(lab, tmp_path):
    for name, age in (("alpha", 4), ("beta", 3), ("alpha", 2)):
        machine = lab.machines[name]
        add_events(machine.state_dir, [machine.gpus[0].uuid], "abcd", age * HOUR_NS, f"AGE_{age}")
    outputs = []
    for options in ([], ["--json"]):
        out = tmp_path / f"out{len(options)}"
        arguments = ["events", "--server", lab.addresses, *options]
        how = {"env": environment(), "stdout": out, "stderr": out, "patch": read_small_pages}
        assert launch(arguments, **how).wait(TIMEOUT_SECONDS) == 0
        outputs.append(out.read_text().splitlines())
    expected = [["alpha", "AGE_4"]] * 4 + [["beta", "AGE_3"]] * 4 + [["alpha", "AGE_2"]] * 4
    assert [line.split()[2:6:3] for line in outputs[0]] == expected
    assert [len(json.loads(line).get("events", [])) for line in outputs[1]] == [8, 4, 0]


def test_since_and_until_bound_the_time(machine, serve):
    for hours in (60, 30, 2):
        add_events(machine.state_dir, [machine.gpus[0].uuid], [str(hours)], hours * HOUR_NS)
    events = ("events", "--json", "--server", serve().address)
    date = f"{datetime.now() - timedelta(hours=40):%Y-%m-%dT%H:%M}"
    assert messages(run(*events, "--since", date)) == ["30", "2"]
    assert messages(run(*events, "--since", "3d", "--until", date)) == ["60"]
    assert messages(run(*events, "--until", "25h")) == ["30"]
    assert "later than --since" in refused(*events, "--since", "1h", "--until", "2h")
    assert "--until" in refused(*events, "--follow", "--until", "1h")


@pytest.mark.parametrize("version", ["today", "0.2.0"])
def test_severity_keeps_what_matters(machine, serve, release, version):
    server = serve(**release if version == "0.2.0" else {})
    server.fresh()
    with server.client.lease("1GiB"):
        machine.raise_xid(machine.gpus[1], 79)
        eventually(lambda: len(server.client.events().events) >= 3)
    for options, has_leases in (([], True), (["--severity", "error"], False)):
        output = run("events", "--server", server.address, *options).stdout
        assert ("XID_79" in output, "LEASE_GRANTED" in output) == (True, has_leases)


def test_what_was_read_is_printed_even_if_a_later_page_fails():
    def list_events(raw, context):
        if ListEventsRequest.FromString(raw).page_token:
            context.abort(grpc.StatusCode.UNAVAILABLE, "Gone.")
        page = ListEventsResponse(events=[{"message": "first"}], next_page_token="1")
        return page.SerializeToString()

    methods = {"ListEvents": grpc.unary_unary_rpc_method_handler(list_events)}
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        events = ("events", "--server", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        server.start()
        text, as_json = run(*events), run(*events, "--json")
        server.stop(None).wait()
    assert (text.returncode, last_words(text.stdout), "Gone" in text.stderr) == (3, ["first"], True)
    assert (as_json.returncode, messages(as_json)) == (3, ["first"])
    assert json.loads(as_json.stdout)["error"]["status"] == "UNAVAILABLE"
