"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_svc.cli.run import command, outages, queue_progress


def give_up_on_an_absent_server_soon():
    outages.ABSENT_SERVER_SECONDS = 1.0


def wait_longer_for_snapshots():
    """Keep a busy machine from passing for a server that does not answer."""
    command.LAST_SNAPSHOT_SECONDS = queue_progress.SNAPSHOT_SECONDS = 20.0


def shorten_calls():
    """Give a call 1 s instead of 10 s, wherever `run` limits it."""
    outages.CALL_SECONDS = outages.MIN_CALL_SECONDS = 1.0
