"""Under any flood, one run adds at most 256 MiB to the host, and another run keeps making progress."""

import json
import sys

import pytest

from tests.containment.flooded_host import FLOODS
from tests.support.processes import run_host

pytestmark = [pytest.mark.docker, pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")]

FLOODED_HOST = "import runpy; runpy.run_module('tests.containment.flooded_host', run_name='__main__')"


def check_flood(name, *flags):
    report = json.loads(run_host(FLOODED_HOST, name, *flags))
    assert report["ending"] == ("PROTOCOL_VIOLATION" if "never reading" in name else "completed"), report
    assert report["added_mib"] <= 256
    assert report["bystander"] == "cancelled"
    assert report["ticks"] > 2


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_stays_within_the_bound(name):
    check_flood(name)


@pytest.mark.parametrize(
    "name", ["never reading wide replies", "control characters in a log and in errors", "everything at once"]
)
def test_a_journalled_flood_stays_within_the_bound(name):
    check_flood(name, "--journal")
