"""Starts the user's command as a child process, and forwards signals to it.

This module can be imported only on Linux, because other systems lack some of these signals.
"""

import errno
import os
import re
import shutil
import signal
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpustat_svc._base.text import quoted
from gpustat_svc.cli.output import CommandError
from gpustat_svc.cli.run import descendants

# These are the exit statuses that shells use.
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127
EXIT_SIGNAL_BASE = 128
# The lease is kept this long for descendants that outlive the command, or longer after a signal.
EXIT_SECONDS, STOP_SECONDS = 0.3, 5.0

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGTERM, signal.SIGALRM, signal.SIGXCPU, signal.SIGPWR)
_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1))
# The si_code of a signal that the kernel sent, as it does for a terminal's Ctrl-C.
_SI_KERNEL = 0x80
# Linux reads this much of a script, and takes the first word for its interpreter.
_HEAD_BYTES, _SHEBANG = 256, re.compile(rb"#![ \t]*([^ \t\n\0]+)")


class ChildProcess:
    """The command that `run` executes, and the thread that forwards signals to it."""

    def __init__(self, command: Sequence[str]) -> None:
        """Check that the program exists, so that a typo fails before any wait in the queue."""
        self._command = command
        self._pid = 0
        self._exited = False
        self._lock = threading.Lock()  # Guards the two fields above.
        self._interrupted = threading.Event()
        self._was_told_to_stop = False
        self._received: set[int] = set()
        # A shell can start this process with children that are not the command's, as for >(tee).
        self._earlier_children: Collection[int] = ()
        self._original_mask: set[int | signal.Signals] = set()
        name = command[0]
        if not (path := shutil.which(name)):
            if Path(name).exists() if "/" in name else shutil.which(name, os.F_OK):
                raise self._error("it is not executable", EXIT_CANNOT_RUN)
            raise self._error("it was not found", EXIT_NOT_FOUND)
        self._path, self._head = path, _read_head(path)
        if (shebang := _SHEBANG.match(self._head)) and not Path(os.fsdecode(shebang[1])).exists():
            reason = f"its interpreter {quoted(os.fsdecode(shebang[1]))} was not found"
            if shebang[1].endswith(b"\r"):
                reason += ", because the script has Windows line endings (CRLF)"
            raise self._error(reason, EXIT_NOT_FOUND)

    def forward_signals(self) -> None:
        """Block the forwarded signals, and start the thread that receives them.

        Call this before any other thread starts, so that every thread inherits the signal mask.
        """
        # If SIGCHLD were inherited as ignored, the kernel would discard the child's exit status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signals = (*_KEYBOARD_SIGNALS, *_STOP_SIGNALS, *_USER_SIGNALS)
        # A signal that the caller ignores, as nohup does SIGHUP, stays ignored.
        forwarded = {number for number in signals if signal.getsignal(number) != signal.SIG_IGN}
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
        if signal.SIGINT in forwarded:
            # `reraise_interrupt` needs SIGINT to kill the process, not to raise KeyboardInterrupt.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=self._forward, args=[forwarded], daemon=True).start()

    def run(self, variables: Mapping[str, str]) -> int:
        """Run the command with these variables added, and return its status as a shell would."""
        environment = _original_environment() | {**variables}
        self._earlier_children = descendants.living()
        descendants.adopt_orphans()
        try:
            try:
                self._spawn(self._command, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC or b"\0" in self._head:
                    raise
                # Like `env` and the shells, this takes text without a shebang for a shell script.
                self._spawn(["/bin/sh", self._path, *self._command[1:]], environment)
        except FileNotFoundError:
            raise self._error("it or its loader was not found", EXIT_NOT_FOUND) from None
        except OSError as error:
            raise self._error(error.strerror, EXIT_CANNOT_RUN) from None
        # Forwarding must stop before the child is reaped, because its PID can then be reused.
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        ) and ended.si_pid != self._pid:
            os.waitpid(ended.si_pid, 0)  # This was an orphan.
        with self._lock:
            self._exited = True
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return status if status >= 0 else EXIT_SIGNAL_BASE - status

    def survivors(self) -> dict[int, str]:
        """Return the processes that the command has left behind, once they had time to exit too."""
        is_stopping = self._was_told_to_stop or self._interrupted.is_set()
        deadline = time.monotonic() + (STOP_SECONDS if is_stopping else EXIT_SECONDS)
        while (left := descendants.living(self._earlier_children)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left

    def was_ended_by_user(self, status: int) -> bool:
        """Return whether a signal to the command or to this process explains an exit status."""
        number = status - EXIT_SIGNAL_BASE
        requests = {*_KEYBOARD_SIGNALS, signal.SIGHUP, signal.SIGTERM}
        # A command that handles a request to stop can exit with any status.
        return number in requests | self._received or bool(requests & self._received)

    def reraise_interrupt(self, status: int) -> None:
        """Kill this process with SIGINT if the exit status is the result of Ctrl-C.

        A shell abandons a loop only if its job was killed by SIGINT, and not if the job exited
        with status 130: https://www.cons.org/cracauer/sigint.html
        """
        # The child gets Ctrl-C at the same time, and can exit before our own thread has seen it.
        if status == EXIT_SIGNAL_BASE + signal.SIGINT and self._interrupted.wait(0.25):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.raise_signal(signal.SIGINT)

    def _spawn(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        # This uses posix_spawn because forking while gRPC's threads run can deadlock:
        # https://github.com/grpc/grpc/blob/master/doc/fork_support.md
        with self._lock:
            self._pid = os.posix_spawnp(
                command[0],
                [*command],
                environment,
                setsigmask=self._original_mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these two.
            )

    def _forward(self, signals: set[int]) -> None:
        """Send each signal on to the child, or exit if the child has not started yet."""
        while True:
            info = signal.sigwaitinfo(signals)
            self._received = self._received | {info.si_signo}  # Another thread reads the old set.
            # The terminal sends Ctrl-C to the child as well. It is not forwarded, because many
            # programs treat a second SIGINT as a request to abort without cleaning up.
            from_keyboard = info.si_code == _SI_KERNEL and info.si_signo in _KEYBOARD_SIGNALS
            if from_keyboard and info.si_signo == signal.SIGINT:
                self._interrupted.set()
            with self._lock:
                if not self._pid:
                    self.reraise_interrupt(EXIT_SIGNAL_BASE + info.si_signo)
                    os._exit(EXIT_SIGNAL_BASE + info.si_signo)
                if not from_keyboard:
                    self._send(info.si_signo)

    def _send(self, number: int) -> None:
        """Send a signal to the command, and to its descendants too if it asks them to stop."""
        pids = [] if self._exited else [self._pid]
        # Each program gives other signals its own meaning, so they could kill a descendant.
        if number in (*_KEYBOARD_SIGNALS, signal.SIGHUP, signal.SIGTERM):
            self._was_told_to_stop = True
            # Parents must come first. A shell whose child died first would go on to its next step.
            pids += [pid for pid in descendants.living(self._earlier_children) if pid not in pids]
        for pid in pids:
            with suppress(PermissionError, ProcessLookupError):
                os.kill(pid, number)

    def _error(self, reason: str | None, status: int) -> CommandError:
        return CommandError(f"Cannot run {quoted(self._command[0])}: {reason}.", status)


def _read_head(path: str) -> bytes:
    """Return the start of a program, or nothing if it may only be executed."""
    with suppress(OSError):
        if Path(path).is_file():  # Opening a FIFO would block.
            with Path(path).open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def _original_environment() -> dict[str, str]:
    """Return the environment that this process was started with.

    os.environ differs from it: Python may add LC_CTYPE, and this package adds GRPC_VERBOSITY.
    """
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}
