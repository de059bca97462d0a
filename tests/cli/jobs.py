"""Runs `gpustat-svc run` on a command that lasts until the test ends it."""

import os

from tests.double.machine import Process, memory
from tests.harness import TIMEOUT_SECONDS, environment, eventually
from tests.launcher import launch

# This prints its PID and its GPUs, and then exits with the status that it reads from a FIFO.
_SCRIPT = 'echo $$ $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER; read status <"$0"; exit $status'
# With this, the server finds real processes in /proc.
REAL_PROCESSES = ("--host-root", "/")


class RunningJob:
    """One `run`, whose files are in `directory`."""

    def __init__(self, directory, options, variables, patch):
        self._out, self._err, self._fifo = (directory / name for name in ("out", "err", "fifo"))
        os.mkfifo(self._fifo)
        self.process = launch(
            ["run", *options, "--", "sh", "-c", _SCRIPT, self._fifo],
            env=environment(**variables),
            stdout=self._out,
            stderr=self._err,
            patch=patch,
        )

    @property
    def output(self):
        return self._out.read_text()

    @property
    def lines(self):
        """What `run` has printed, without the program's name."""
        return [line.removeprefix("gpustat-svc: ") for line in self._err.read_text().splitlines()]

    @property
    def pid(self):
        """The command's PID, once it has started."""
        return int(self._started()[0])

    @property
    def variables(self):
        """The command's CUDA_VISIBLE_DEVICES and any CUDA_DEVICE_ORDER, once it has started."""
        return self._started()[1:]

    def line_with(self, words):
        """Wait for a line that has these words, and return it."""
        return eventually(lambda: next((line for line in self.lines if words in line), None))

    def end(self, status=0):
        """Have the command exit, and return the exit status of `run`."""
        self._started()
        self._fifo.write_text(f"{status}\n")
        return self.wait()

    def wait(self):
        return self.process.wait(TIMEOUT_SECONDS)

    def _started(self):
        eventually(lambda: self.output or self.process.poll() is not None)
        assert self.output, self.lines
        return self.output.split()


def use(machine, device, *processes):
    """Make these the only processes on a GPU or MIG device. Each is a PID and its details."""
    device.processes[:] = [Process(pid, **details) for pid, details in processes]
    total, reserved, *_rest = device.memory
    device.memory = memory(total, reserved, sum(process.used for process in device.processes))
    machine.save()
