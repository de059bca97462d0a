"""Wrong verdicts on a GPU that were seen or feared in the field, each through a real server."""

import json
import os
import signal

import pytest

from gpustat_client import GpuStatsError
from gpustat_svc.agent.health.log_reader import MAX_BACKLOG_BYTES
from tests.double.machine import GIB, Error, EventType, Mig, numbered_gpu, uuid_of
from tests.harness import HTTP, codes, eventually, fetch, run
from tests.health.snapshots import (
    DEGRADED,
    HEALTHY,
    UNHEALTHY,
    UNKNOWN,
    after_readings,
    event_codes,
    finding_codes,
    health_of,
    wait_for_codes,
    with_fatal_xid,
    xids,
)
from tests.launcher import COMMAND
from tests.prerequisites import program
from tests.state.databases import locked, query

plain_log = pytest.mark.parametrize("log", ["plain"], indirect=True)


def test_a_fast_stream_on_one_of_two_servers_clears_no_fault(machine, serve):
    streaming, other = serve(), serve()
    stream = streaming.client.watch(interval=0.1, fields="utilization")
    streaming.sync_state()
    with_fatal_xid(machine, other, 48)
    for _ in range(12):
        machine.gpus[0].millijoules += 1000
        machine.save()
        other.fresh(), other.sync_state(), next(stream)
    assert [health_of(after_readings(s)) for s in (streaming, other)] == [
        (UNHEALTHY, ["XID_48"])
    ] * 2


@pytest.mark.parametrize("odd", [0, 10**15])
def test_one_odd_energy_reading_clears_no_fault(machine, serve, odd):
    server, gpu = with_fatal_xid(machine, serve("--interval", "1h")), machine.gpus[0]
    server.fresh()
    for millijoules in (odd, gpu.millijoules):
        gpu.millijoules = millijoules
        machine.save()
        assert codes(server.fresh().gpus[0]) == ["XID_79"]
    assert codes(after_readings(server).gpus[0]) == ["XID_79"]


def test_a_reset_clears_the_earlier_fault_and_not_the_one_just_after_it(machine, serve):
    server = with_fatal_xid(machine, serve("--interval", "1h"), 48)
    server.fresh()
    machine.gpus[0].millijoules = 10
    machine.save()
    machine.raise_xid(machine.gpus[0], 119)
    eventually(lambda: 119 in xids(server.client.snapshot()))
    assert codes(after_readings(server, 6).gpus[0]) == ["XID_119"]


@pytest.mark.parametrize("sign", ["energy", "recovery action"])
def test_without_persistence_mode_an_unload_is_no_reset(machine, serve, sign):
    gpu = machine.gpus[0]
    gpu.persistence_mode = 0
    server = with_fatal_xid(machine, serve(), 95)
    gpu.recovery_action = int(sign == "recovery action")
    machine.save()
    after_readings(server)
    # To turn persistence mode on afterwards makes it no reset either.
    with machine.broken("crash"):
        eventually(lambda: server.client.config().server.findings)
        gpu.millijoules, gpu.recovery_action, gpu.persistence_mode = 10, 0, 1
    eventually(server.fresh)
    (condition,) = after_readings(server).gpus[0].health.conditions
    assert (condition.code, "clear-faults" in condition.remedy) == ("XID_95", True)


def test_doctor_notices_a_reset_that_no_server_saw(machine, serve):
    server = with_fatal_xid(machine, serve())
    server.fresh()
    server.stop()
    machine.gpus[0].millijoules = 10
    machine.save()
    assert run("doctor", "--host-root", machine.directory, **machine.environment).returncode == 0


def check_faults_are_unknown(server):
    snapshot = server.fresh()
    assert [health_of(snapshot, n) for n in range(4)] == [(UNKNOWN, ["FAULTS_UNKNOWN"])] * 4
    with pytest.raises(GpuStatsError, match="FAULTS_UNKNOWN"):
        server.client.lease(GIB, wait=False).__enter__()
    assert "--no-state" in run("show", "--server", server.address).stdout


def test_nothing_is_leased_until_a_locked_database_has_been_read(machine, serve):
    with_fatal_xid(machine, serve()).stop()
    run("cordon", 1, **machine.environment)
    with locked(machine.state_dir):
        check_faults_are_unknown(server := serve("--interval", "1h"))
    wait_for_codes(server, ["CORDONED"], 1)
    assert [codes(gpu) for gpu in server.fresh().gpus] == [["XID_79"], ["CORDONED"], [], []]


def test_a_database_of_a_later_format_leaves_the_faults_unknown(machine, serve):
    serve().stop()
    query(machine.state_dir, "PRAGMA user_version = 2")
    check_faults_are_unknown(serve())
    assert run("doctor", "--host-root", machine.directory, **machine.environment).returncode == 1
    assert serve("--no-state").fresh().summary.healthy_count == 4


def test_a_database_that_may_not_be_read_stops_a_server_but_not_doctor(machine, serve):
    with_fatal_xid(machine, serve()).stop()
    (machine.state_dir / "state.db").chmod(0)
    as_anybody = [program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    command = [*as_anybody, COMMAND] if os.geteuid() == 0 else [COMMAND]
    check_faults_are_unknown(serve(command=command))
    options = ("--json", "--host-root", machine.directory)
    result = run("doctor", *options, command=command, **machine.environment)
    findings = json.loads(result.stdout)["health"]["findings"]
    assert (result.returncode, [f["code"] for f in findings]) == (0, ["STATE_UNAVAILABLE"])


def test_the_xid_of_a_slot_goes_to_the_card_that_is_in_it_now(machine, watch, log):
    machine.reboot()
    with_fatal_xid(machine, watch()).stop()
    machine.gpus[0].uuid = uuid_of(9)
    machine.reboot()
    log.raise_xid(119)
    snapshot = (server := watch()).fresh()
    assert (health_of(snapshot), snapshot.conditions) == ((UNHEALTHY, ["XID_119"]), [])
    (event,) = (event for event in server.client.events().events if event.code == "XID_119")
    assert event.uuid == uuid_of(9)


def test_nvlink_xids_are_judged_by_their_words(machine, watch, log):
    server = watch()
    for index, xid, word in [(1, 145, "Nonfatal"), (0, 149, "Fatal")]:
        machine.raise_xid(machine.gpus[index], xid)
        log.raise_xid(xid, index, f"NETIR_LINK_EVT {word} XC0 i0 Link 04 (0x025001c6 0x00000000)")
    machine.raise_xid(machine.gpus[2], 145)
    wait_for_codes(server, ["XID_145"], 2)
    snapshot = server.fresh()
    assert [gpu.health.state for gpu in snapshot.gpus] == [UNHEALTHY, HEALTHY, DEGRADED, HEALTHY]
    assert xids(snapshot, 1) == [145]
    assert not server.client.find_fit(devices=0).fits
    server.stop(signal.SIGKILL)
    assert health_of(watch().fresh()) == (UNHEALTHY, ["XID_149"])


@pytest.mark.parametrize("notice_first", [False, True])
def test_the_notice_that_comes_with_an_xid_follows_that_xids_policy(machine, serve, notice_first):
    server = serve("--fatal-xids", "48,79")
    server.fresh()
    for kind in [EventType.XID, EventType.GPU_UNAVAILABLE][:: -1 if notice_first else 1]:
        machine.raise_event(machine.gpus[0], kind, 119)
    eventually(lambda: {(0, "XID_119"), (0, "GPU_UNAVAILABLE")} <= set(event_codes(server)))
    assert health_of(server.fresh()) == (DEGRADED, ["XID_119"])


def test_the_xid_metric_shows_a_fault_while_it_lasts_and_then_zero(machine, serve):
    def metric():
        lines = fetch(f"http://{server.http_address}/metrics")[1].splitlines()
        name = "DCGM_FI_DEV_XID_ERRORS{"
        return float(next(x for x in lines if x.startswith(name) and 'gpu="0"' in x).split()[-1])

    server, gpu = with_fatal_xid(machine, serve(*HTTP), 119), machine.gpus[0]
    machine.raise_xid(gpu, 13)
    eventually(lambda: xids(server.fresh()) == [119, 13])
    assert metric() == 119
    gpu.millijoules = 10
    machine.save()
    after_readings(server)
    assert metric() == 0
    machine.raise_xid(gpu, 31)
    eventually(lambda: metric() == 31)


def test_events_carry_their_remedies(machine, serve):
    server = serve()
    server.fresh()
    for xid in (13, 31, 43, 94, 54):
        machine.raise_xid(machine.gpus[0], xid)
    wait_for_codes(server, ["XID_54"])
    remedies = {event.code: event.remedy for event in server.client.events().events}
    assert len(set(remedies.values()) - {""}) == 5
    assert "Compute Sanitizer" in remedies["XID_31"]
    assert "power cables" in remedies["DEGRADED"]


def test_a_gpu_with_fewer_links_than_the_others_on_its_board_has_links_down(machine, serve):
    machine.gpus[1].nvlinks = (0,) * 18
    server = serve(CUDA_VISIBLE_DEVICES="1,2")
    assert [codes(gpu) for gpu in server.fresh().gpus] == [["NVLINK_DOWN"], []]
    machine.gpus[1].nvlinks = (1,) * 18
    machine.gpus[2].nvlinks, machine.gpus[2].millijoules = (1,) * 12 + (0,) * 6, 10
    machine.save()
    assert [codes(gpu) for gpu in server.fresh().gpus] == [[], ["NVLINK_DOWN"]]


@pytest.mark.parametrize("fabric", [Error.NOT_SUPPORTED, (3, 3, 0, 0)])
def test_bridged_pairs_beside_cards_without_bridges_are_healthy(machine, serve, fabric):
    machine.gpus = [numbered_gpu(number) for number in range(6)]
    for gpu, count in zip(machine.gpus, (12, 12, 18, 18, 0, 0), strict=True):
        gpu.fabric, gpu.nvlinks = fabric, (1,) * count + (0,) * (18 - count)
    assert after_readings(serve()).summary.healthy_count == 6


def test_no_cleared_fault_returns_from_the_log_after_the_clock_has_stepped_back(
    machine, watch, log
):
    machine.reboot()
    server = watch()
    log.raise_xid(145, words="RLW_RXPIPE Nonfatal XC0 i0 Link 13")
    log.raise_xid(79)
    eventually(lambda: codes(server.client.snapshot().gpus[0]) == ["XID_79"])
    server.stop()
    assert run("clear-faults", "0", **machine.environment).returncode == 0
    query(machine.state_dir, f"UPDATE log_cursors SET time_ns = time_ns + {3600 * 10**9}")
    for _ in range(2):
        server = watch()
        assert codes(server.fresh().gpus[0]) == []
        server.stop()


def test_mig_on_a_hidden_gpu_neither_ends_a_link_fault_nor_shows(machine, serve):
    for gpu in machine.gpus:
        gpu.fabric = Error.NOT_SUPPORTED
    server = serve(CUDA_VISIBLE_DEVICES="0")
    server.fresh()
    machine.gpus[0].nvlinks = (1,) * 12 + (0,) * 6
    for machine.gpus[1].mig_mode in ((0, 0), (1, 1), (0, 0)):
        machine.gpus[1].mig_slots = (
            {0: Mig(uuid_of(0, "MIG"))} if machine.gpus[1].mig_mode[0] else {}
        )
        machine.save()
        assert health_of(server.fresh()) == (DEGRADED, ["NVLINK_DOWN"])
    assert "MIG" not in str(server.client.events())


def test_a_vgpu_without_a_licence_is_degraded(machine, serve):
    machine.gpus[0].licences, machine.gpus[1].licences = (0, 0), (0, 1)
    server = serve()
    assert [codes(gpu) for gpu in server.fresh().gpus] == [["VGPU_UNLICENSED"], [], [], []]
    assert "nvidia-gridd" in run("doctor", **machine.environment).stdout
    machine.gpus[0].licences = (1, 0)
    machine.save()
    assert server.fresh().summary.healthy_count == 4


@plain_log
def test_the_lines_of_other_loggers_count_and_unclear_ones_are_a_finding(watch, log):
    server = watch()
    log.write(
        f"Dec 25 03:00:00 node1 alice: {log.line(79, 3)}",
        f"kern  :warn  : 2025-01-21T04:41:44,287197+00:00 {log.line(119, 0)}",
        f"1737434504.287197 node1 kernel: {log.line(120, 1)}",
        "[ 51.000456] NVRM: The NVIDIA GPU 0000:1a:00.0\n",
        "             NVRM: (PCI ID: 10de:2330) installed in this system has\n",
        "             NVRM: fallen off the bus and is not responding to commands.\n",
    )
    wait_for_codes(server, ["XID_79"], 2)
    assert finding_codes(server) == ["XID_119", "XID_120", "XID_79"]
    log.write(json.dumps({"MESSAGE": log.line(48, 3)}), "\n")
    eventually(lambda: "XID_NOT_UNDERSTOOD" in finding_codes(server))


@plain_log
def test_the_end_of_a_huge_log_counts_in_the_first_snapshot(watch, log):
    watch().stop()
    # What is cut off this line must not make it the kernel's.
    cut_line, last = log.line(48, 1), log.line(79)
    os.truncate(log.path, GIB)
    log.write("\nDec 25 03:00:00 node1 alice: ", cut_line)
    os.truncate(log.path, log.path.stat().st_size + MAX_BACKLOG_BYTES - len(cut_line + last) - 1)
    log.write("\n", last)
    server = watch()
    assert server.client.snapshot().gpus[0].health.state != HEALTHY
    wait_for_codes(server, ["XID_79"])
    assert server.fresh().summary.healthy_count == 3


def test_links_are_compared_on_a100_boards_but_not_while_mig_is_unknown(machine, serve):
    for gpu in machine.gpus:
        gpu.name, gpu.fabric, gpu.nvlinks = "NVIDIA A100-SXM4-80GB", Error.NOT_SUPPORTED, (1,) * 12
    machine.gpus[0].nvlinks = (0,) * 12
    with machine.broken(Error.UNKNOWN, machine.gpus[0], "MigMode"):
        assert codes(after_readings(server := serve()).gpus[0]) == []
    assert codes(server.fresh().gpus[0]) == ["NVLINK_DOWN"]


def test_a_link_to_a_database_on_a_disk_that_is_away_leaves_the_faults_unknown(machine, serve):
    machine.state_dir.symlink_to(machine.directory / "unmounted")
    check_faults_are_unknown(serve())


def test_an_energy_value_that_version_0_2_0_stored_is_no_evidence_of_a_reset(machine, serve):
    with_fatal_xid(machine, serve()).stop()
    query(machine.state_dir, "UPDATE faults SET energy_joules = 9000.0, awaits_reset = 1")
    machine.gpus[0].millijoules = 10
    assert codes(after_readings(serve()).gpus[0]) == ["XID_79"]
