"""Takes web.png, a picture of `gpustat-svc web` on three simulated nodes. It needs Chromium."""

import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from playwright.sync_api import sync_playwright

from gpustat_client import Client, GpuStatsError
from gpustat_svc.testing import SimulatedServer
from gpustat_svc.web.lab import HISTORY_SECONDS

PROGRAM = str(Path(sys.executable).with_name("gpustat-svc"))
BUSY_NODE, PAGE = "127.0.0.1:50071", "127.0.0.1:50081"


def main() -> None:
    with ExitStack() as stack:

        def start(*arguments: str) -> None:
            process = subprocess.Popen([PROGRAM, *arguments], env={"NODE_NAME": "node1"})
            stack.enter_context(process)
            stack.callback(process.terminate)

        start("serve", "--simulate", "--listen", BUSY_NODE)
        faulty = stack.enter_context(SimulatedServer(4, hostname="node2"))
        leased = stack.enter_context(SimulatedServer(2, hostname="node3"))
        faulty.raise_xid(1, 79)
        client = stack.enter_context(Client(leased.address))
        stack.enter_context(client.lease("24GiB", holder="batch: finetune.py"))
        threading.Thread(target=_wait_for_two_gpus, args=[client], daemon=True).start()
        start("web", "--listen", PAGE, "--server", f"{BUSY_NODE},{faulty.address},{leased.address}")
        time.sleep(HISTORY_SECONDS)  # The charts fill up in this time.
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1400, "height": 860})
            page.goto(f"http://{PAGE}/")
            page.wait_for_selector(".gpu")
            page.screenshot(path=Path(__file__).with_name("web.png"))


def _wait_for_two_gpus(client: Client) -> None:
    with suppress(GpuStatsError), client.lease(gpu_count=2, holder="training: pretrain.py"):
        pass


main()
