import pytest

from tests.dsh.harness import Dsh, install


@pytest.fixture
def dsh(tmp_path_factory):
    return Dsh(install(), tmp_path_factory.mktemp("dsh-home"))
