import itertools

import pytest

from tests.followers.chat import Chat
from tests.followers.commands import Following
from tests.followers.patches import retry_quickly
from tests.state.test_rollback import release  # noqa: F401


@pytest.fixture
def follow(tmp_path):
    """Starts `events --follow` with some options. Other keywords are variables."""
    started, numbers = [], itertools.count()

    def start(*options, patch=retry_quickly, **variables):
        started.append(Following(tmp_path / f"follow{next(numbers)}", options, patch, variables))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        print(each.stdout, each.stderr)  # Shown if the test failed.
    assert not any("Traceback" in each.stderr for each in started)


@pytest.fixture
def chat():
    with Chat() as server:
        yield server
