"""Finds the default state directory."""

import os
from collections.abc import Mapping
from pathlib import Path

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


def servers_directory(environment: Mapping[str, str]) -> Path:
    """Return the default directory, or the systemd unit's if only that has been used."""
    directory = default_directory(environment)
    is_used = environment.get("STATE_DIRECTORY") or os.path.lexists(directory)
    return UNIT_DIRECTORY if not is_used and os.path.lexists(UNIT_DIRECTORY) else directory
