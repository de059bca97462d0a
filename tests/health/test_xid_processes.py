"""Which processes the event of an XID names."""

import pytest

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.health.kernel_messages import LineParser
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_INFO
from tests.double.machine import Mig, uuid_of
from tests.harness import eventually, run
from tests.health.patches import wait_long_for_lines
from tests.health.snapshots import wait_for_codes, xids

HEAD = "NVRM: Xid (PCI:0000:18:00"


def xid_events(server):
    return [event for event in server.client.events().events if event.code.startswith("XID")]


def named(server):
    return [[(p.pid, p.name) for p in event.processes] for event in xid_events(server)]


@pytest.mark.parametrize(
    ("words", "process"),
    [
        ("pid=41, name=pt_main_thread, Ch 00000008", (41, "pt_main_thread")),
        ("pid=41, Ch 00000008", (41, "")),
        ("pid=41, name=<unknown>, Ch 00000008", (41, "")),
        ("pid=41, name=a, pid=9, name=b, Ch 00000008", (41, "a")),
        ("pid=41, name=\udcff, Ch 00000008", (41, "?")),
        ("pid='<unknown>', name=<unknown>, pid=9", None),
        ("pid=99999999999, name=a, Ch 00000008", None),
        ("pid=0, name=a, Ch 00000008", None),
    ],
)
def test_the_process_of_a_line(words, process):
    (event,) = LineParser(Clock()).parse(f"{HEAD}): 31, {words}", None, is_backlog=False)
    line = event.log_line
    assert ((line.pid, line.name) if hasattr(line, "pid") else None) == process


def test_an_xid_names_a_process_that_has_just_left(machine, serve):
    pid = machine.add_process(machine.gpus[0], "train")
    server = serve()
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    machine.gpus[0].processes.clear()
    machine.save()
    server.fresh()
    machine.raise_xid(machine.gpus[0], 31)
    assert eventually(lambda: named(server)) == [[(pid, "train")]]


@pytest.mark.parametrize("log", ["kmsg", "plain"], indirect=True)
@pytest.mark.parametrize("first", ["NVML", "line"])
def test_an_xid_names_its_lines_process_first_and_health_does_not_wait(machine, watch, log, first):
    pid = machine.add_process(machine.gpus[0], "bystander")
    server = watch(patch=wait_long_for_lines)
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    reports = [lambda: machine.raise_xid(machine.gpus[0], 48), lambda: log.raise_xid(48)]
    reports.pop(first == "line")()
    wait_for_codes(server, ["XID_48"])
    reports.pop()()
    assert eventually(lambda: named(server)) == [[(7, "python3"), (pid, "bystander")]]


@pytest.mark.parametrize(
    ("word", "severity"), [("Fatal", SEVERITY_ERROR), ("Nonfatal", SEVERITY_INFO)]
)
def test_a_later_line_gives_an_nvlink_xid_its_severity(machine, watch, log, word, severity):
    server = watch(patch=wait_long_for_lines)
    machine.raise_xid(machine.gpus[0], 145)
    eventually(lambda: xids(server.fresh()))
    log.raise_xid(145, words=f"RLW_RXPIPE {word} XC0")
    assert [event.severity for event in eventually(lambda: xid_events(server))] == [severity]


def test_an_xid_that_waits_for_its_line_outlasts_a_stop(machine, watch):
    server = watch(patch=wait_long_for_lines)
    machine.raise_xid(machine.gpus[0], 31)
    eventually(lambda: xids(server.fresh()))
    server.stop()
    assert named(watch()) == [[]]


def test_a_line_reveals_no_process_of_a_hidden_mig_device(machine, watch, log):
    own, other = (Mig(uuid_of(n, "MIG"), (n, 0)) for n in (1, 2))
    machine.gpus[0].enable_mig({0: own, 1: other})
    server = watch(CUDA_VISIBLE_DEVICES=own.uuid)
    for xid, place in ((13, " GPU-I:01 GPU-CI:00"), (31, " GPU-I:02 GPU-CI:00"), (43, "")):
        log.write(log.record(f"{HEAD}{place}): {xid}, pid={xid}, name=job, Details"))
    eventually(lambda: len(named(server)) == 3)
    assert named(server) == named(watch()) == [[(13, "job")], [], []]


def test_a_name_from_the_log_stays_text(watch, log):
    server = watch()
    log.write(log.record(f"{HEAD}): 31, pid=7, name=a\x1b[2Jb, Details"))
    eventually(lambda: named(server))
    assert r"a\x1b[2Jb (PID 7)" in run("events", "--server", server.address).stdout
