"""The command that `run` runs, and the signals that are meant for it."""

import os
import shutil
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpustat_svc.cli.output import CommandError
from gpustat_svc.text import quoted

EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127
EXIT_SIGNAL_BASE = 128

_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")
_FORWARDED_SIGNALS = (
    *_KEYBOARD_SIGNALS,
    "SIGHUP",
    "SIGTERM",
    "SIGUSR1",
    "SIGUSR2",
    "SIGALRM",
    "SIGXCPU",
    "SIGPWR",
)
_SI_KERNEL = 0x80


class ChildProcess:
    def __init__(self, command: Sequence[str]) -> None:
        """Fails now, and not after an hour in the queue, if there is no such program."""
        name = command[0]
        if not shutil.which(name):
            if Path(name).exists() if "/" in name else shutil.which(name, os.F_OK):
                raise CommandError(
                    f"Cannot run {quoted(name)}: it is not executable.", EXIT_CANNOT_RUN
                )
            raise CommandError(f"Cannot run {quoted(name)}: it was not found.", EXIT_NOT_FOUND)
        self._command = command
        self._pid = 0
        self._exited = self._interrupted = False
        self._lock = threading.Lock()
        self._original_mask: set[int | signal.Signals] = set()

    def forward_signals(self) -> None:
        """Call it before any other thread starts: each must inherit the mask."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While it is ignored, no status is kept.
        signals: list[int] = [
            signal.Signals[name] for name in _FORWARDED_SIGNALS if hasattr(signal, name)
        ]
        signals += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
        wanted = {s for s in signals if signal.getsignal(s) != signal.SIG_IGN}  # As under nohup.
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        if signal.SIGINT in wanted:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # For `reraise_interrupt`.
        threading.Thread(target=self._forward, args=[wanted], daemon=True).start()

    def run(self, variables: Mapping[str, str]) -> int:
        """With the caller's environment and these. Its exit status, as a shell would give it."""
        environment = _original_environment() | {**variables}
        try:
            with self._lock:  # Not by fork, which gRPC's threads do not survive.
                self._pid = os.posix_spawnp(
                    self._command[0],
                    [*self._command],
                    environment,
                    setsigmask=self._original_mask,
                    setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
                )
        except OSError as error:
            status = EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_CANNOT_RUN
            raise CommandError(
                f"Cannot run {quoted(self._command[0])}: {error.strerror}.", status
            ) from None
        os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        with self._lock:  # Once it is reaped, its PID may be another's.
            self._exited = True
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return status if status >= 0 else EXIT_SIGNAL_BASE - status

    def reraise_interrupt(self, status: int) -> None:
        """A shell's loop stops on Ctrl-C only if the job died of it, and did not merely exit."""
        if self._interrupted and status == EXIT_SIGNAL_BASE + signal.SIGINT:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.raise_signal(signal.SIGINT)

    def _forward(self, signals: set[int]) -> None:
        keys = [signal.Signals[name] for name in _KEYBOARD_SIGNALS]
        while True:
            info = signal.sigwaitinfo(signals)
            # The terminal has sent Ctrl-C to the child too, and a second often means "abort".
            from_keyboard = info.si_code == _SI_KERNEL and info.si_signo in keys
            with self._lock, suppress(PermissionError):
                self._interrupted |= from_keyboard and info.si_signo == signal.SIGINT
                if not self._pid:
                    self.reraise_interrupt(EXIT_SIGNAL_BASE + info.si_signo)
                    os._exit(EXIT_SIGNAL_BASE + info.si_signo)
                if not from_keyboard and not self._exited:
                    os.kill(self._pid, info.si_signo)


def _original_environment() -> dict[str, str]:
    """Python and this program have each added to os.environ."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, equals, value in pairs if name and equals}
