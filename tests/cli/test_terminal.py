"""Tests the output of the commands on a terminal. test_watch.py has the full-screen display."""

import io
import os
import pty
import re
import select
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest
from rich.console import Console

from gpustat_svc.cli.render.snapshot import SnapshotView
from tests.double.machine import GIB, Machine, memory
from tests.harness import TIMEOUT_SECONDS, Server, environment, eventually, run
from tests.launcher import COMMAND

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
UNSAFE_NAME = "\x1b]0;x\x07[red]a:smile:\u202e\r"
WIDE_ROW = r"0  RTX.* healthy +█+░+ +150.0/180.0  100%   50C  1200/1200W"
GREEN = "\x1b[32m"


@pytest.fixture(scope="module")
def wide_server(tmp_path_factory):
    """A server whose first GPU has a very long name and the widest likely values."""
    directory = tmp_path_factory.mktemp("wide")
    machine = Machine(directory / "machine")
    gpu = machine.gpus[0]
    gpu.name = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    gpu.memory, gpu.utilization = memory(180 * GIB, 0, 150 * GIB), (100, 0)
    gpu.milliwatts = gpu.limit_milliwatts = 1_200_000
    machine.save()
    server = Server(directory / "log", "--host-root", machine.directory, **machine.environment)
    yield server
    assert server.stop() == 0
    assert "Traceback" not in server.log


@contextmanager
def terminal(*arguments, **variables):
    """Run the command on a pseudo-terminal.

    Yields a function that waits until the output matches a pattern, and returns all of it.
    """
    master, slave = pty.openpty()
    variables = {"TERM": "xterm", "COLUMNS": "80", "LINES": "50", "PYTHONUTF8": "1"} | variables
    command = [COMMAND, *arguments]
    process = subprocess.Popen(command, env=environment(**variables), stdout=slave, stderr=slave)
    os.close(slave)
    output = bytearray()

    def read_output():
        with suppress(OSError):  # Reading fails once the command has exited.
            while select.select([master], [], [], 0.05)[0]:
                output.extend(os.read(master, 1 << 16))
        return output.decode(errors="replace")

    def wait_for(pattern):
        eventually(lambda: re.search(pattern, ESCAPES.sub("", read_output())))
        return read_output()

    try:
        yield wait_for
    finally:
        process.send_signal(signal.SIGINT)
        read_output()
        process.wait(TIMEOUT_SECONDS)
        os.close(master)


@pytest.mark.parametrize("history", [None, {0: [100]}], ids=["show", "watch"])
@pytest.mark.parametrize("columns", [72, 80, 200])
def test_names_are_shortened_before_any_number_is(wide_server, history, columns):
    style = {"force_terminal": True, "color_system": "standard", "no_color": False}
    console = Console(file=io.StringIO(), width=columns, height=50, **style)
    console.print(SnapshotView(wide_server.client.snapshot(), history))
    output = console.file.getvalue()
    assert re.search(WIDE_ROW, ESCAPES.sub("", output))
    assert GREEN in output


def test_show_fits_a_narrow_terminal_and_is_colored(wide_server):
    with terminal("show", "--server", wide_server.address, COLUMNS="72") as wait_for:
        assert GREEN in wait_for(WIDE_ROW)


def test_a_long_process_name_wraps_before_any_number_is_cut(simulated):
    with terminal("show", "--server", simulated.address, COLUMNS="72") as wait_for:
        wait_for(r"3 +60318 +notebooks +5,930 MiB +0% +5h +4h +python3")


def test_escape_codes_and_markup_in_names_are_not_interpreted(machine, serve):
    machine.gpus[0].name = UNSAFE_NAME
    machine.add_process(machine.gpus[0], UNSAFE_NAME)
    server = serve(NVIDIA_VISIBLE_DEVICES=UNSAFE_NAME)
    eventually(lambda: server.fresh().gpus[0].processes[0].name)
    escaped = r"\x1b]0;x\x07[red]a:smile:\u202e\r"
    for command, count in (("show", 2), ("config", 1)):
        with terminal(command, "--server", server.address, COLUMNS="200") as wait_for:
            output = wait_for(f"(?s)({re.escape(escaped)}.*){{{count}}}")
        assert not {"\x07", "\u202e"} & set(output)
        assert run(command, "--server", server.address).stdout.count(escaped) == count


def test_a_terminal_without_unicode_gets_ascii(machine, serve):
    machine.gpus[0].name = "Gráfica"
    address = serve().address
    for command in ("show", "watch"):
        with terminal(command, "--server", address, PYTHONIOENCODING="ascii") as wait_for:
            assert wait_for(r"Gr\S+fica.*\.{6}").isascii()
    # Python reads PYTHONIOENCODING only at startup, so a forked process would ignore it.
    piped = run("show", "--server", address, command=[COMMAND], PYTHONIOENCODING="ascii")
    assert r"Gr\xe1fica" in piped.stdout
