"""Implements `doctor --timings`, which prints what each NVML call costs on this machine."""

import json
import subprocess
from collections.abc import Sequence

from gpustat_svc.agent.driver import outages
from gpustat_svc.agent.driver.worker_process import worker_command
from gpustat_svc.cli.output import EXIT_UNAVAILABLE, CommandError, print_line

TIMEOUT_SECONDS = 120


def print_timings(disabled_samplers: Sequence[str], as_json: bool) -> None:
    """Time the calls in a process of their own, because NVML can hang or crash."""
    try:
        result = subprocess.run(
            [*worker_command("timings"), *disabled_samplers],
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CommandError("The driver hangs.", EXIT_UNAVAILABLE) from None
    lines = [line for line in result.stdout.splitlines() if line.startswith(b'{"calls"')]
    if not lines:
        raise CommandError(
            "The process that reads NVML crashed. Run `gpustat-svc doctor` to find the sampler.",
            EXIT_UNAVAILABLE,
        )
    if outage := outages.in_driver_sample((report := json.loads(lines[-1]))["driver"]):
        raise CommandError(f"{outage.message} Run `gpustat-svc doctor`.", EXIT_UNAVAILABLE)
    calls = sorted(report["calls"], key=lambda call: -call["median_seconds"])
    if as_json:
        print_line(json.dumps({"calls": calls}, separators=(",", ":")))
        return
    from gpustat_svc.cli.render import cells
    from gpustat_svc.cli.render.screen import print_view

    table = cells.table("NVML function", "Calls>", "Errors>", "Median us>", "Slowest us>")
    for call in calls:
        times = (f"{call[key] * 1e6:,.0f}" for key in ("median_seconds", "max_seconds"))
        table.add_row(call["function"], str(call["count"]), str(call["error_count"]), *times)
    print_view(table)
