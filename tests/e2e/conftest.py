"""Installs the working tree in the boxes' shared /opt, and builds its image, once for all tests."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.e2e.box import DOWNLOADS, HERE, Box
from tests.e2e.engines import build_images

ROOT = HERE.parents[1]


def pytest_collection_modifyitems(items):
    for item in (item for item in items if HERE in item.path.parents):
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def shared():
    """A directory with opt/source, and with opt/gpustat-svc as docs/operations.md installs it."""
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as name:
        source = Path(name, "opt/source")
        listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
        for file in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
            if (ROOT / file).exists():
                (source / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / file, source / file)
        with Box(Path(name)) as box:
            box.start().run("python3", "-m", "venv", "/opt/gpustat-svc")
            box.run("pip", "install", "--no-index", "--find-links=/downloads/wheels", "/opt/source")
        yield Path(name)


@pytest.fixture(scope="session")
def images(shared):
    """The path in every box of an archive with the images."""
    with Box(shared) as box:
        return build_images(box.start())


@pytest.fixture
def box(shared):
    """A box that is not started yet."""
    with Box(shared) as unstarted:
        yield unstarted
