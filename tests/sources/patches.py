"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import subprocess

from gpustat_svc.agent import pipeline
from gpustat_svc.agent.driver import schedule, supervisor


def make_workers_unkillable():
    """Only a kernel can make a process unkillable, so the server's SIGKILL is dropped instead."""
    subprocess.Popen.kill = lambda self: None


def retry_lost_gpus_quickly():
    supervisor.LOST_GPU_RETRY_INTERVAL_SECONDS = 0.2


def replace_hung_workers_at_once():
    supervisor.HUNG_WORKER_TIMEOUT_SECONDS = 0


def sample_settings_often():
    schedule.SETTINGS_PERIOD_SECONDS = 0.3


def poll_only_memory_for_waiters():
    """Leave out the slower polls of a queue, so that the calls of the fast one can be told."""
    pipeline._PERIODS_WITH_QUEUE = {schedule.FOR_WAITERS: pipeline.PERIOD_WITH_QUEUE_SECONDS}
