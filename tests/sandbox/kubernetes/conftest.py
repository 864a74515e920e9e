import pytest


@pytest.fixture
def namespace(cluster):
    """A namespace of the test's own, made from the manifests."""
    return cluster.new_namespace()
