"""The `usage` command."""

import csv
import io
import json
import subprocess
from datetime import datetime, timedelta, timezone

import pytest

from gpustat_svc.cli.values import moment
from tests.double.machine import Error
from tests.harness import environment, refused, run
from tests.launcher import COMMAND
from tests.usage.meters import DAY, HOUR, Meter, SetClock, gpu, job

NOVEMBER = ("--since", "2025-11-01", "--until", "2025-12-01")
OCTOBER_31 = datetime(2025, 10, 31, tzinfo=timezone.utc).timestamp()


def store(directory, hostname, *readings):
    """Store readings, each with its length in seconds, from the last day of October 2025 on."""
    clock = SetClock()
    clock.wall = OCTOBER_31
    meter = Meter(clock, directory, hostname=hostname)
    for reading, seconds in readings:
        meter.see(reading, seconds=seconds)
    meter.write()


def november(servers, zone="UTC0"):
    # Only a new interpreter reads the time zone.
    return run("usage", *NOVEMBER, "--server", servers, command=[COMMAND], TZ=zone)


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("zone", "first", "hours"),
    [("UTC0", 24, 720), ("<+0545>-5:45", 18.25, 720), ("EST5EDT,M3.2.0,M11.1.0", 28, 721)],
)
def test_a_month_is_the_callers_local_month(machine, serve, zone, first, hours):
    inside = (gpu(job("al", sm_percent=9)), hours * HOUR)
    before, after = (gpu(job("early")), first * HOUR), (gpu(job("late")), DAY)
    store(machine.state_dir, "node1", before, inside, after)
    result = november(serve(NODE_NAME="node1").address, zone)
    assert lines(result)[0].startswith("GPU-hours on node1 from 2025-11-01 00:00")
    figures = f"{hours}.00 {hours}.00"
    expected = ["USER HELD BUSY", f"al {figures}", f"Total {figures}", "Unobserved: none."]
    assert (result.returncode, lines(result)[1:]) == (0, expected)


def test_many_nodes_are_added_up_once_each(serve, tmp_path, closed_port):
    store(tmp_path / "1", "node1", (gpu(job("al", sm_percent=0)), 3 * DAY))
    store(tmp_path / "2", "node2", (gpu(job("al", 3), job("")), 5 * DAY))
    addresses = [
        serve("--state-dir", tmp_path / number, NODE_NAME=f"node{number}").address
        for number in "12"
    ]
    result = november(",".join(addresses))
    assert (result.returncode, lines(result)[1:]) == (
        0,
        [
            "USER HELD BUSY UNMEASURED",
            "al 120.00 0.00 72.00",
            "(unknown) 24.00 0.00 24.00",
            "Total 144.00 0.00 96.00",
            "Unobserved: 672.00 h on node1, 624.00 h on node2.",
        ],
    )
    second, dead = (
        serve("--state-dir", tmp_path / "1", NODE_NAME="node1"),
        closed_port,
    )
    servers = ",".join([*addresses, second.address, dead])
    result = november(servers)
    assert (result.returncode, lines(result)[-2]) == (1, "Total 144.00 0.00 96.00")
    assert f"{second.address} is not in the total" in result.stderr
    assert f"The usage of {dead} is missing." in result.stderr
    answers = map(json.loads, run("usage", "--json", "--server", servers).stdout.splitlines())
    assert [answer.get("hostname") for answer in answers] == ["node1", "node2", "node1", None]
    assert run("usage", "--server", f"{dead},unix:{tmp_path}/none").returncode == 3


def test_a_node_counts_once_while_its_driver_is_down(machine, serve):
    store(machine.state_dir, "node1", (gpu(job("al")), 3 * DAY))
    (server := serve(NODE_NAME="node1")).sync_state()
    server.stop()
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    result = november(",".join(serve(NODE_NAME="node1").address for _ in range(2)))
    assert (result.returncode, lines(result)[-2].split()[:2]) == (0, ["Total", "48.00"])


def test_hours_that_may_be_missing_make_the_status_1(machine, serve):
    machine.break_calls(Error.GPU_IS_LOST, machine.gpus[1])
    result = november(serve(CUDA_VISIBLE_DEVICES="0,1").address)
    assert (result.returncode, "GPU 1 is not identified." in result.stderr) == (1, True)


def test_names_stay_text_in_a_spreadsheet(machine, serve):
    plain = ["zoë", "李", 'a,"b";=c', "mark", "a1"]
    guarded = ["=1+1", "+1", "-1", "@a", " =1", "007", "mar-1", "TRUE", "(unknown)", "\uff1d1"]
    jobs = [job(name) for name in [*plain, *guarded, "\t=1", ""]]
    store(machine.state_dir, "node1", (gpu(*jobs), DAY + 17 * HOUR))
    command = [COMMAND, "usage", "--csv", *NOVEMBER, "--server", serve(NODE_NAME="node1").address]
    variables = environment(TZ="UTC0", PYTHONIOENCODING="ascii")
    result = subprocess.run(command, env=variables, capture_output=True, check=True)
    assert result.stdout.startswith(b'\xef\xbb\xbf"user","held_gpu_hours",')
    _header, *rows = csv.reader(io.StringIO(result.stdout.decode("utf-8-sig")))
    names = [*plain, *(f"'{name}" for name in guarded), "'\\t=1", "(unknown)"]
    assert sorted(rows) == sorted([name, "1.0", "0.0", "1.0"] for name in names)
    assert b"17.00 held, 0.00 busy. Unobserved: 703.00 h on node1." in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--since", "2026-02-30"], "not a valid date: day"),
        (["--until", "11/01/2026"], "nor a date such as 2026-11-01"),
        (["--since", "0001-01-01"], "year must be"),
        (["--since", "1d", "--until", "2d"], "--since must be before --until"),
        (["--since", "2199-01-01"], "--since must be before now"),
        (["--since", "30"], "needs a unit"),
        (["--csv", "--json"], "only one of"),
    ],
)
def test_bad_input_is_explained(closed_port, arguments, words):
    assert words in refused("usage", *arguments, "--server", closed_port)


def test_the_forms_of_a_time():
    noon = datetime(2026, 11, 1, 12, tzinfo=timezone.utc)
    for text in ("2026-11-01T12Z", "2026-11-01 17:45+0545", "2026-11-01t08:30:00.000-03:30"):
        assert moment(text) == noon
    assert moment("20261101") == moment("2026-11-01") == datetime(2026, 11, 1).astimezone()
    assert abs(datetime.now(timezone.utc) - moment("36h") - timedelta(hours=36)) < timedelta(
        hours=1
    )
