"""What a person sees, on a real pseudo-terminal."""

import os
import pty
import re
import select
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.double.machine import GIB, memory
from tests.harness import TIMEOUT_SECONDS, environment, eventually, run
from tests.launcher import COMMAND

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
HOSTILE = "\x1b]0;x\x07[red]a:smile:\u202e\r"


@contextmanager
def terminal(*arguments, **variables):
    """Yields a function that returns all the output so far, once that matches a pattern."""
    ours, theirs = pty.openpty()
    variables = {"TERM": "xterm", "COLUMNS": "80", "LINES": "50", "PYTHONUTF8": "1"} | variables
    command = [COMMAND, *arguments]
    process = subprocess.Popen(command, env=environment(**variables), stdout=theirs, stderr=theirs)
    os.close(theirs)
    output = bytearray()

    def so_far():
        with suppress(OSError):  # It has exited.
            while select.select([ours], [], [], 0.05)[0]:
                output.extend(os.read(ours, 1 << 16))
        return output.decode(errors="replace")

    def until(pattern):
        eventually(lambda: re.search(pattern, ESCAPES.sub("", so_far())))
        return so_far()

    try:
        yield until
    finally:
        process.send_signal(signal.SIGINT)
        so_far()
        process.wait(TIMEOUT_SECONDS)
        os.close(ours)


@pytest.mark.parametrize("command", ["show", "watch"])
@pytest.mark.parametrize("columns", [72, 80, 200])
def test_names_give_way_before_any_figure_does(machine, serve, command, columns):
    gpu = machine.gpus[0]
    gpu.name = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    gpu.memory, gpu.utilization = memory(180 * GIB, 0, 150 * GIB), (100, 0)
    gpu.milliwatts = gpu.limit_milliwatts = 1_200_000
    with terminal(command, "--server", serve().address, COLUMNS=str(columns)) as until:
        output = until(r"0  RTX.* healthy +█+░+ +150.0/180.0  100%   50C  1200/1200W")
    assert "\x1b[32m" in output


def test_watch_draws_history_and_takes_stale_figures_away(machine, serve):
    machine.gpus[0].utilization = (0, 0)
    server = serve()
    with terminal("watch", "--interval", "0.2", "--server", server.address) as until:
        until("▁▁")
        machine.gpus[0].utilization = (100, 0)
        machine.save()
        until("▁▁█")
        server.stop()
        last_frame = until("Reconnecting").rpartition("\x1b[H")[2]
    assert "Reconnecting" in last_frame
    assert "H100" not in last_frame


def test_names_stay_plain_text(machine, serve):
    machine.gpus[0].name = HOSTILE
    machine.add_process(machine.gpus[0], HOSTILE)
    server = serve(NVIDIA_VISIBLE_DEVICES=HOSTILE)
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    spelled = r"\x1b]0;x\x07[red]a:smile:\u202e\r"
    for command, count in (("show", 2), ("config", 1)):
        with terminal(command, "--server", server.address, COLUMNS="200") as until:
            output = until(f"(?s)({re.escape(spelled)}.*){{{count}}}")
        assert not {"\x07", "\u202e"} & set(output)
        assert run(command, "--server", server.address).stdout.count(spelled) == count


def test_a_terminal_without_unicode_gets_ascii(machine, serve):
    machine.gpus[0].name = "Gráfica"
    address = serve().address
    with terminal(
        "watch", "--server", address, command=[COMMAND], PYTHONIOENCODING="ascii", COLUMNS="100"
    ) as until:
        assert until(r"Gr\S+fica.*\.{6}").isascii()
    assert (
        r"Gr\xe1fica"
        in run("show", "--server", address, command=[COMMAND], PYTHONIOENCODING="ascii").stdout
    )
