"""A real terminal for the tests of `watch`."""

import re
import shlex
import subprocess

from tests.harness import environment, eventually
from tests.launcher import COMMAND
from tests.prerequisites import program


class Tmux:
    """A terminal that runs `watch`, and then prints its exit status."""

    def __init__(self, socket):
        self._command = [program("tmux"), "-u", "-f", "/dev/null", "-S", socket]

    def __call__(self, *arguments, check=True):
        how = {"env": environment(PYTHONUTF8="1"), "capture_output": True, "text": True}
        return subprocess.run([*self._command, *arguments], check=check, **how).stdout

    def watch(self, *options, columns=80, rows=24):
        script = f"{shlex.join([COMMAND, 'watch', *options])}; echo status $?; read _"
        self("new-session", "-d", "-x", str(columns), "-y", str(rows), "sh", "-c", script)

    def press(self, *keys):
        self("send-keys", *keys)

    def shows(self, pattern):
        """Return the screen once it matches a pattern."""
        screens = [""]
        try:
            eventually(
                lambda: (
                    screens.append(self("capture-pane", "-p"))
                    or re.search(pattern, screens[-1], re.DOTALL)
                )
            )
        finally:
            print(screens[-1])  # This is shown if the test fails.
        return screens[-1]
