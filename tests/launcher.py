"""Starts `gpustat-svc` in a process of its own.

Importing gRPC and the product takes longer than most tests do. So by default the process is forked
from one that has imported them already, and then calls the real entry point. Pass `command` to
execute a program instead, wherever the start or exit of the interpreter itself matters.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from gpustat_svc.cli.main import COMMANDS

COMMAND = str(Path(sys.executable).with_name("gpustat-svc"))

_forkserver = multiprocessing.get_context("forkserver")
_forkserver.set_forkserver_preload(
    [
        "gpustat_svc.cli.main",
        *(f"gpustat_svc.cli.{module}" for module in COMMANDS.values()),
        "gpustat_svc.cli.render.fleet",
        "gpustat_svc.cli.render.screen",
        "gpustat_svc.cluster.controller.app",
        "gpustat_svc.cluster.extender.app",
        "gpustat_svc.agent.api.http.app",
        "gpustat_svc.agent.api.serve",
        "anyio._backends._asyncio",
        "pytest",  # multiprocessing imports the main module again in each child.
        "uvloop",
        __name__,
    ]
)


def launch(arguments, *, env, stdout, stderr, cwd=None, command=None, patch=None):
    """Start the command with its output in the files at two paths, and return it like Popen.

    `patch` is a module-level function for the forked process to call first. It changes what a test
    cannot wait for or cause, and lives in a `patches` module beside the test.
    """
    arguments = [str(argument) for argument in arguments]
    with stdout.open("a") as out, stderr.open("a") as err:
        if command is None:
            return _ForkedProcess(arguments, env, stdout, stderr, cwd, patch)
        assert patch is None
        return subprocess.Popen([*command, *arguments], env=env, stdout=out, stderr=err, cwd=cwd)


class _ForkedProcess:
    """The part of Popen's interface that tests use."""

    def __init__(self, *settings):
        self._process = _forkserver.Process(target=_main, args=settings, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(COMMAND, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _main(arguments, env, stdout, stderr, cwd, patch):
    for fd, path in ((1, stdout), (2, stderr)):
        with path.open("a") as file:
            os.dup2(file.fileno(), fd)
    os.environ.clear()
    # The product sets this variable on import, which was before the fork.
    os.environ.update({"GRPC_VERBOSITY": "NONE"} | env)
    os.chdir(cwd or ".")
    sys.argv = [COMMAND, *arguments]
    if patch:
        before = _product_names()
        patch()
        # Assigning to a name that has since been renamed would otherwise silently change nothing.
        unknown = _product_names() - before
        assert not unknown, f"The patch sets names that do not exist: {unknown}"

    from gpustat_svc.cli.main import main

    main()


def _product_names():
    """Return every attribute of the product's loaded modules, and of the classes in them."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gpustat_")]
    classes = [v for module in modules for v in vars(module).values() if isinstance(v, type)]
    return {(owner, name) for owner in (*modules, *classes) for name in vars(owner)}
