"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import os
import signal
import time

from gpustat_svc.agent.events import xids

STEP_BACK_SIGNAL = signal.SIGUSR1


def step_clock_back_on_request():
    """The machine's own clock must not be set, so the server alone sees it go back an hour."""
    real_time_ns = time.time_ns

    def step_back(*_arguments):
        time.time_ns = lambda: real_time_ns() - 3600 * 10**9

    signal.signal(STEP_BACK_SIGNAL, step_back)


def pretend_gvisor():
    answer = os.uname_result(("Linux", "", "4.4.0", "#1 SMP Sun Jan 10 15:06:54 PST 2016", ""))
    os.uname = lambda: answer


def wait_long_for_lines():
    xids.WAIT_FOR_LINE_SECONDS = xids.WAIT_FOR_WORDS_SECONDS = 600
