import pytest

from tests.extender.cluster import Cluster


@pytest.fixture
def cluster(control_plane):
    with Cluster(control_plane) as cluster:
        yield cluster
