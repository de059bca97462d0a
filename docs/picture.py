"""Draws watch.svg, which shows `gpustat-svc watch` after ten seconds on the simulated node."""

import io
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

from gpustat_client import Client
from gpustat_svc.cli.render.snapshot import SnapshotView

DEVICES = [0, 2, 3, 4, 6, 7]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        address = f"unix:{directory}/socket"
        program = Path(sys.executable).with_name("gpustat-svc")
        command = [str(program), "serve", "--simulate", "--listen", address, "--lease-grace", "0"]
        with subprocess.Popen(command, env={"NODE_NAME": "node1"}) as server:
            try:
                view = _watch(Client(address, timeout=30))
            finally:
                server.terminate()
    console = Console(file=io.StringIO(), record=True, force_terminal=True, width=110)
    console.print(view)
    svg = console.export_svg(title="gpustat-svc watch", theme=MONOKAI)
    # Remove rich's web fonts, so that the picture loads nothing from another site.
    svg = svg[: svg.index("@font-face")] + svg[svg.index(".terminal-") :]
    # Without this attribute, some viewers collapse the spaces that align the columns.
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
    Path(__file__).with_name("watch.svg").write_text(svg)


def _watch(client: Client) -> SnapshotView:
    """Return a view of the last of 20 snapshots, which are taken while a lease is held."""
    history: defaultdict[int, list[int | None]] = defaultdict(list)
    with client:
        next(client.watch(on_disconnect=lambda _error: None))  # Wait for the server to start.
        with client.lease(24 << 30, devices=3, holder="batch: finetune.py (60412)"):
            for snapshot in islice(client.watch(devices=DEVICES, interval=0.5), 20):
                for gpu in snapshot.gpus:
                    known = gpu.utilization.HasField("gpu_percent")
                    history[gpu.index].append(gpu.utilization.gpu_percent if known else None)
    return SnapshotView(snapshot, history)


main()
