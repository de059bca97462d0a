"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import threading
import time

from gpustat_svc.agent.cdi import monitor, registry
from gpustat_svc.agent.cdi.checks import own_container
from gpustat_svc.agent.hostfiles.host import HostFiles


def log_each_parse():
    """Print the thread of each parse, and look for changes often so that the test waits less."""
    monitor.POLL_INTERVAL_SECONDS = 0.05
    parse = registry.parse

    def logging_parse(data):
        print("parsed on", threading.current_thread().name, flush=True)
        return parse(data)

    registry.parse = logging_parse


def hide_own_gpu():
    """Have the command find no GPU in its own container, whatever the real /dev holds."""
    own_container.CONTROL_NODE = "/dev/null/nvidiactl"  # No file can have this path.


def hang_file_reads():
    HostFiles.read = lambda *_arguments: time.sleep(999)
    monitor.REFRESH_TIMEOUT_SECONDS = 0.2
