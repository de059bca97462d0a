"""The full-screen display of `watch`, in tmux."""

import signal

import psutil

from tests.double.machine import GIB, memory


def test_one_node_scrolls_to_its_last_row_and_quits(tmux, simulated):
    tmux.watch("--server", simulated.address)
    screen = tmux.shows(
        r"q quit  ↑↓ scroll  / filter  Tab processes  s sort: index  1-22 of 3\d\n$"
    )
    assert "61733" not in screen
    tmux.press("Down")
    tmux.shows(" 2-23 of ")
    tmux.press("End")
    assert "SIMULATED" in tmux.shows("61733").splitlines()[0]
    tmux.press("PageUp")
    tmux.shows(" 1-22 of ")
    tmux("resize-window", "-x", "160", "-y", "50")
    tmux.shows("H100 80GB.*61733.*sort: index\n$")
    tmux.press("q")
    assert "q quit" not in tmux.shows("status 0")


def test_numbers_stay_whole_and_colored_in_a_narrow_terminal(tmux, machine, serve):
    gpu = machine.gpus[0]
    gpu.name = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    gpu.memory, gpu.utilization = memory(180 * GIB, 0, 150 * GIB), (100, 0)
    gpu.milliwatts = gpu.limit_milliwatts = 1_200_000
    tmux.watch("--server", serve().address, columns=72)
    tmux.shows(r"0  RTX[^\n]* healthy +█+░+ +150.0/180.0  100%   50C  1200/1200W")
    assert "\x1b[32mhealthy" in tmux("capture-pane", "-p", "-e")


def test_the_history_is_drawn_and_old_values_vanish_on_a_disconnection(tmux, machine, serve):
    machine.gpus[0].utilization = (0, 0)
    server = serve()
    tmux.watch("--interval", "0.2", "--server", server.address)
    tmux.shows("▁▁")
    machine.gpus[0].utilization = (100, 0)
    machine.save()
    tmux.shows("▁▁█")
    server.stop()
    assert "H100" not in tmux.shows("Reconnecting")
    serve("--listen", server.address)
    tmux.shows("H100")


def test_many_nodes_can_be_sorted_and_filtered(tmux, lab):
    tmux.watch("--server", lab.addresses)
    tmux.shows("3 nodes   7 GPUs, 4 free.*alpha.*beta.*gamma.*User")
    tmux.press("s")
    tmux.shows(r"\nbeta [^\n]*\n  1 .*\nalpha .*\ngamma .*sort: free memory")
    tmux.press("/", "free beta", "Enter")
    screen = tmux.shows(r"3 of 4 free.*Filter: free beta\n q quit.*Esc clear")
    assert (screen.count("H100"), "alpha" in screen) == (3, False)
    assert screen.startswith("3 nodes   7 GPUs, 4 free   3 of 7 shown\n")
    tmux.press("/", "q")  # This is part of the filter, and does not quit.
    tmux.shows("No GPU matches")
    tmux.press("Escape")
    tmux.shows("alpha")
    tmux.press("Tab")
    tmux.shows(r"PID.*\nbeta [^\n]*40,960 MiB.*\nalpha .*\ngamma [^\n]*<img src=x>\[red\]\\x1b")
    tmux.press("Tab")
    tmux.shows(r"4 free\nalpha [^\n]*1 of 2 free\nbeta [^\n]*\ngamma [^\n]*\n\n")
    tmux.press("C-c")
    tmux.shows("^status 0")


def test_a_fault_of_the_node_stays_on_the_screen(tmux, serve):
    tmux.watch("--server", serve("--expect-gpus", 5, NODE_NAME="n").address, rows=6)
    tmux.shows("^n  GPU_MISSING  driver[^\n]*\nNode GPU_MISSING: ")
    tmux.press("End")
    assert "Node GPU_MISSING" not in tmux.shows("^n  GPU_MISSING  driver.* 3  H100")
    tmux.press("Tab")
    tmux.shows("^1 node, 1 with a fault   4 GPUs")


def test_the_filter_finds_a_node_by_its_fault(tmux, lab):
    lab.restart("alpha", "--expect-gpus", 3)
    tmux.watch("--server", lab.addresses)
    tmux.shows("3 nodes, 1 with a fault .*\nalpha [^\n]*GPU_MISSING  1 of 2 free\nNode GPU_MISSING")
    for word in ("fault", "missing"):
        tmux.press("/", word, "Enter")
        screen = tmux.shows(f"Filter: {word}\n q quit")
        assert (screen.count("H100"), "\nbeta" in screen) == (2, False)
        tmux.press("Escape")
        tmux.shows("\nbeta")


def test_a_frozen_node_loses_its_figures_and_gets_them_back(tmux, lab):
    tmux.watch("--server", lab.addresses, "--interval", "0.2", columns=160, rows=50)
    tmux.shows("History.*3 of 4 free")
    lab.servers["beta"].process.send_signal(signal.SIGSTOP)
    try:
        screen = tmux.shows(r"beta [^\n]* has stopped sending snapshots")
    finally:
        lab.servers["beta"].process.send_signal(signal.SIGCONT)
    assert screen.count("H100") == 3
    tmux.shows("3 of 4 free")


def test_sigterm_restores_the_terminal(tmux, simulated):
    tmux.watch("--server", simulated.address)
    tmux.shows("q quit")
    (watch,) = psutil.Process(int(tmux("display", "-p", "#{pane_pid}"))).children()
    watch.terminate()
    assert "q quit" not in tmux.shows("status 143")


def test_a_wrong_address_ends_the_command_with_the_cause(tmux, closed_port):
    tmux.watch("--server", closed_port)
    tmux.shows("^gpustat-svc: Cannot reach .*Connection refused.*\nstatus 3")
