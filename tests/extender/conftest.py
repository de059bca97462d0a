import pytest

from tests.extender.cluster import Cluster


@pytest.fixture
def cluster(control_plane):
    """An empty cluster on the shared control plane."""
    with Cluster(control_plane) as cluster:
        yield cluster
