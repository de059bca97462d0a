"""The host's files, as far as they can be seen from here."""

import errno
import os
import stat
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpustat_svc.common.files import read_file

MAX_LINKS = 40

T = TypeVar("T")


class PathStatus(Enum):
    ABSENT = "absent"
    UNSEEN = "unseen"  # It may well exist on the host.


class FileStat(NamedTuple):
    mode: int
    major: int = 0
    minor: int = 0
    size: int = 0
    # Of a regular file: changes whenever its contents may have.
    stamp: tuple[int, ...] = ()

    @property
    def node_type(self) -> str | None:
        return {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}.get(stat.S_IFMT(self.mode))


def in_container(environment: Mapping[str, str]) -> bool:
    marks = ("/.dockerenv", "/run/.containerenv")
    variables = ("KUBERNETES_SERVICE_HOST", "container", "APPTAINER_CONTAINER")
    return any(map(os.path.lexists, marks)) or any(name in environment for name in variables)


class HostFiles:
    """Asks the system about each path once, so that `changed` can tell when to look again.

    Symlinks are followed as the host would, with `root` for its `/`. If `root` may not be the
    host's at all, as in a container, what is absent is only unseen.
    """

    def __init__(self, root: Path, *, certain: bool = True) -> None:
        self._certain = certain
        self._root = str(root).rstrip("/")
        self._answers: dict[tuple[Callable[[str], Any], str], Any] = {}

    def changed(self) -> bool:
        return any(ask(path) != answer for (ask, path), answer in self._answers.items())

    def look(self, path: str, *, follow: bool = True) -> FileStat | PathStatus:
        real = self._resolve(path, follow)
        found = self._ask(_lstat, self._root + real)
        return (
            PathStatus.UNSEEN
            if found is PathStatus.ABSENT and not self._would_show(real)
            else found
        )

    def locate(self, path: str) -> str:
        """Where the host's path is from here."""
        return self._root + self._resolve(path, follow=True)

    def names_in(self, directory: str) -> list[str] | PathStatus:
        if isinstance(found := self.look(directory), PathStatus):
            return found
        return self._ask(_listdir, self.locate(directory))

    def read(self, path: str) -> bytes:
        """Return a file's bytes, as `read_file` does. Raises OSError."""
        return read_file(self.locate(path))

    def _ask(self, ask: Callable[[str], T], path: str) -> T:
        if (ask, path) not in self._answers:
            self._answers[ask, path] = ask(path)
        answer: T = self._answers[ask, path]
        return answer

    def _resolve(self, path: str, follow: bool) -> str:
        done, pending, links = "", path.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if part == "..":
                done = done.rpartition("/")[0]
            elif part not in ("", "."):
                step = f"{done}/{part}"
                found = self._ask(_lstat, self._root + step)
                if isinstance(found, PathStatus):
                    return "/".join([step, *reversed(pending)])
                if not (stat.S_ISLNK(found.mode) and (pending or follow)):
                    done = step
                    continue
                if (links := links + 1) > MAX_LINKS:
                    return f"{step}/."  # The system will refuse it, as it is a loop there too.
                target = self._ask(_readlink, self._root + step)
                pending += target.split("/")[::-1]
                done = "" if target.startswith("/") else done
        return done or "/"

    def _would_show(self, path: str) -> bool:
        """Whether the part of the host that holds this path is here at all."""
        if not self._certain:
            return False
        parent = path.rpartition("/")[0]
        if parent.endswith("/cdi") and isinstance(self.look(parent), FileStat):
            return True
        top = self._ask(_is_filled, f"{self._root}/{path.split('/')[1]}")
        if top is not None:  # An empty /dev or /run is a mount that did not come along.
            return top
        return all(self._ask(_is_filled, f"{self._root}/{name}") for name in ("dev", "etc", "usr"))


def _lstat(path: str) -> FileStat | PathStatus:
    try:
        found = os.lstat(path)
    except (OSError, ValueError) as error:
        return _lack(error)
    if stat.S_ISREG(found.st_mode):
        stamp = (found.st_ino, found.st_mtime_ns, found.st_ctime_ns)
        return FileStat(found.st_mode, size=found.st_size, stamp=stamp)
    return FileStat(found.st_mode, os.major(found.st_rdev), os.minor(found.st_rdev))


def _listdir(path: str) -> list[str] | PathStatus:
    try:
        return sorted(os.listdir(path), key=os.fsencode)  # noqa: PTH208
    except OSError as error:
        return _lack(error)


def _readlink(path: str) -> str:
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:  # Replaced just now, which `changed` is about to notice.
        return ""


def _is_filled(directory: str) -> bool | None:
    try:
        with os.scandir(directory) as entries:
            return any(entry.name != "cdi" for entry in entries)  # That is often mounted alone.
    except (OSError, ValueError) as error:
        return None if _lack(error) is PathStatus.ABSENT else False


def _lack(error: Exception) -> PathStatus:
    absent = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
    return (
        PathStatus.UNSEEN
        if isinstance(error, OSError) and error.errno not in absent
        else PathStatus.ABSENT
    )
