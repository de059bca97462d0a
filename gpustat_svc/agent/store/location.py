"""Finds the default state directory, and the one that a running server uses."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

from gpustat_svc.agent.store.locks import has_server

FILE_NAME = "state.db"
UNIT_DIRECTORY = Path("/var/lib/gpustat-svc")


def default_directory(environment: Mapping[str, str]) -> Path:
    """Return the directory that systemd gives a service, or else the user's own.

    See https://specifications.freedesktop.org/basedir/latest/, which ignores a relative path.
    """
    if given := environment.get("STATE_DIRECTORY"):
        return Path(given.partition(":")[0])
    home = Path(environment.get("XDG_STATE_HOME", ""))
    if not home.is_absolute():
        # Path.home would raise for a container's user who has no home directory.
        home = Path(os.path.expanduser("~/.local/state"))  # noqa: PTH111
    return home / "gpustat-svc"


def is_in_home(directory: Path, environment: Mapping[str, str]) -> bool:
    """Return whether this is the user's own directory, which all nodes of a lab often share."""
    return directory == default_directory({**environment, "STATE_DIRECTORY": ""})


def used_directories(environment: Mapping[str, str]) -> list[Path]:
    """Return the one directory that a command is to use, or two if either could be meant.

    Those are the user's own and then the systemd unit's. A running server decides between them.
    """
    own = default_directory(environment)
    both = [own, UNIT_DIRECTORY]
    if environment.get("STATE_DIRECTORY") or len(set(map(os.path.realpath, both))) == 1:
        return [own]
    return (
        [directory for directory in both if has_server(directory)]
        or [directory for directory in both if _last_written(directory) is not None]
        or [directory for directory in both if os.path.lexists(directory)][:1]
        or [own]
    )


def servers_directory(environment: Mapping[str, str]) -> Path:
    """Return the directory to read: the running server's, or else the one last written to."""
    return max(used_directories(environment), key=lambda path: _last_written(path) or 0)


def _last_written(directory: Path) -> float | None:
    """Return when a directory's database was written, or None if it has none."""
    try:
        return (directory / FILE_NAME).stat().st_mtime
    except PermissionError:  # A server that this user cannot see may be writing to it now.
        return math.inf if os.path.lexists(directory) else None
    except OSError:
        return None
