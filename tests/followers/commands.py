"""A running `events --follow`."""

import re

from tests.harness import environment, eventually
from tests.launcher import launch


class Following:
    def __init__(self, directory, options, patch, variables):
        directory.mkdir()
        self._out, self._err = directory / "out", directory / "err"
        self.process = launch(
            ["events", "--follow", *options],
            env=environment(no_proxy="*", **variables),
            stdout=self._out,
            stderr=self._err,
            patch=patch,
        )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def codes(self):
        return re.findall(r"^.*?  (?:GPU \d|node )  (\w+)", self.stdout, re.MULTILINE)

    def wait_for(self, pattern):
        return eventually(lambda: re.search(pattern, self.stdout))
