"""Looks at the host's files, which a container sees under a mount point, perhaps only in part."""

import errno
import os
import stat
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpustat_svc._base.files import read_file
from gpustat_svc._base.proc import in_gvisor

MAX_SYMLINKS = 40
_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_NODE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}

T = TypeVar("T")


class PathStatus(Enum):
    """Why a path has no `FileStat`."""

    ABSENT = "absent"  # The host does not have the path.
    UNSEEN = "unseen"  # The host may have the path, but this process cannot tell.


class FileStat(NamedTuple):
    """The parts of a `stat` result that matter here. They differ whenever the file has changed."""

    mode: int
    major: int = 0
    minor: int = 0
    size: int = 0
    # A regular file has its inode and change times here.
    stamp: tuple[int, ...] = ()

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def node_type(self) -> str | None:
        """The letter that `mknod` uses for this type of file, or None if it is not a node."""
        return _NODE_TYPES.get(stat.S_IFMT(self.mode))


def in_container(environment: Mapping[str, str]) -> bool:
    """Return whether this process runs in a container, going by the marks that engines leave."""
    files = ("/.dockerenv", "/run/.containerenv")
    variables = ("KUBERNETES_SERVICE_HOST", "container", "APPTAINER_CONTAINER")
    has_mark = any(map(os.path.lexists, files)) or any(name in environment for name in variables)
    return has_mark or in_gvisor()


class HostFiles:
    """A view of the host's files, in which symlinks resolve as on the host, with `root` as `/`.

    Every lookup is cached, and `changed` tells when the view is out of date.

    Pass `is_host=False` if `root` may be a container's own. No path is then reported as absent.
    `mounted_alone` is the name of any directory that is often mounted without the rest of its
    parent. Its presence shows nothing about the parent, and it is taken to be complete itself.
    """

    def __init__(self, root: Path, *, is_host: bool = True, mounted_alone: str | None = None):
        self._root = str(root).rstrip("/")
        self._is_host = is_host
        self._mounted_alone = mounted_alone
        self._cache: dict[tuple[Callable[..., Any], tuple[Any, ...]], Any] = {}

    def changed(self) -> bool:
        """Return whether any lookup that was made would now give another result."""
        lookups = list(self._cache.items())  # Another thread may add to them meanwhile.
        return any(lookup(*args) != result for (lookup, args), result in lookups)

    def look(self, path: str, *, follow: bool = True) -> FileStat | PathStatus:
        """Return what `stat` gives for a host path, or what `lstat` gives if `follow` is false."""
        resolved = self._resolve(path, follow)
        found = self._cached(_lstat, self._root + resolved)
        if found is PathStatus.ABSENT and not self._is_mounted(resolved):
            return PathStatus.UNSEEN
        return found

    def locate(self, path: str) -> str:
        """Return the path by which this process can open a host path."""
        return self._root + self._resolve(path, follow=True)

    def names_in(self, directory: str) -> list[str] | PathStatus:
        """Return the sorted names in a directory, or the reason why it cannot be listed."""
        if isinstance(found := self.look(directory), PathStatus):
            return found
        return self._cached(_listdir, self.locate(directory))

    def read(self, path: str) -> bytes:
        """Return a file's bytes, as `read_file` does. Raises OSError."""
        return read_file(self.locate(path))

    def _cached(self, lookup: Callable[..., T], *args: Any) -> T:
        if (lookup, args) not in self._cache:
            self._cache[lookup, args] = lookup(*args)
        result: T = self._cache[lookup, args]
        return result

    def _resolve(self, path: str, follow: bool) -> str:
        """Return the host path with its symlinks and `..` resolved, staying inside the root."""
        resolved, pending, links = "", path.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif part not in ("", "."):
                step = f"{resolved}/{part}"
                found = self._cached(_lstat, self._root + step)
                if isinstance(found, PathStatus):
                    return "/".join([step, *reversed(pending)])
                if not (stat.S_ISLNK(found.mode) and (pending or follow)):
                    resolved = step
                    continue
                if (links := links + 1) > MAX_SYMLINKS:
                    return f"{step}/."  # The "." makes even lstat follow the loop, and fail.
                target = self._cached(_readlink, self._root + step)
                pending += target.split("/")[::-1]
                resolved = "" if target.startswith("/") else resolved
        return resolved or "/"

    def _is_mounted(self, path: str) -> bool:
        """Return whether the part of the host that would hold this path can be seen from here."""
        if not self._is_host:
            return False
        parent = path.rpartition("/")[0]
        is_separate = parent.rpartition("/")[2] == self._mounted_alone
        if is_separate and isinstance(self.look(parent), FileStat):
            return True
        # A mount of the host's / that is not recursive leaves /dev and /run empty.
        if (filled := self._is_filled(path.split("/")[1])) is not None:
            return filled
        # A missing top-level directory is believed only if the root otherwise looks complete.
        return all(map(self._is_filled, ("dev", "etc", "usr")))

    def _is_filled(self, name: str) -> bool | None:
        """Return whether a top-level directory is seen to have entries, or None if it is absent."""
        return self._cached(_has_entries, f"{self._root}/{name}", self._mounted_alone)


def _has_entries(directory: str, except_for: str | None) -> bool | None:
    try:
        with os.scandir(directory) as entries:
            return any(entry.name != except_for for entry in entries)
    except (OSError, ValueError) as error:
        return None if _status_after(error) is PathStatus.ABSENT else False


def _lstat(path: str) -> FileStat | PathStatus:
    try:
        found = os.lstat(path)
    except (OSError, ValueError) as error:
        return _status_after(error)
    if stat.S_ISREG(found.st_mode):
        stamp = (found.st_ino, found.st_mtime_ns, found.st_ctime_ns)
        return FileStat(found.st_mode, size=found.st_size, stamp=stamp)
    return FileStat(found.st_mode, os.major(found.st_rdev), os.minor(found.st_rdev))


def _listdir(path: str) -> list[str] | PathStatus:
    try:
        return sorted(os.listdir(path), key=os.fsencode)  # noqa: PTH208
    except OSError as error:
        return _status_after(error)


def _readlink(path: str) -> str:
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:  # The link was replaced just now, which `changed` will notice.
        return ""


def _status_after(error: OSError | ValueError) -> PathStatus:
    """Return what a failed lookup shows. A ValueError means that no file can have such a path."""
    if isinstance(error, OSError) and error.errno not in _ABSENT_ERRNOS:
        return PathStatus.UNSEEN
    return PathStatus.ABSENT
