"""A store on a disk that is full or read-only. Each test has a small file system in a mount namespace of its own."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.store.make_fixture import FIXTURES

pytestmark = pytest.mark.slow

HOST = shlex.join([sys.executable, str(Path(__file__).with_name("host.py"))])
TOOL = """
import json, shutil, sys
from flowcage import RunStore
store = RunStore(sys.argv[1])
runs = store.page(100)
calls = sum(len(list(store.calls(run.id))) + len(store.events(run.id)) for run in runs)
if sys.argv[2:]:
    store.remove(runs[0].id)
reserve = sum(path.stat().st_size for path in store.path.parent.glob("*-reserve"))
print(json.dumps([len(runs), calls > 0, len(store.page(100)), shutil.disk_usage(store.path).free + reserve]))
"""
LOOK = f"{shlex.join([sys.executable, '-c', TOOL])} disk"
FILL = "(cat /dev/zero >disk/filler || true) 2>/dev/null"


@pytest.fixture
def on_a_small_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    for name in ("v1.db", "v2.db"):
        shutil.copyfile(FIXTURES / name, tmp_path / name)

    def shell(commands):
        mounted = f"mount -t tmpfs -o size=4m tmpfs disk; {commands}"
        namespace = ["unshare", "--map-root-user", "--mount", "sh", "-ec", mounted]
        return subprocess.run(namespace, cwd=tmp_path, capture_output=True, text=True)

    if sys.platform != "linux" or shell("true").returncode:
        pytest.skip("cannot mount a small disk in a private namespace here")

    def last_line(commands):
        done = shell(commands)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return last_line


def host(**options):
    return f"{HOST} disk {shlex.quote(json.dumps({'seed': 1, 'fresh': True, **options}))} || true"


STORES = {
    "closed": host(),
    "killed, with a log": host(kill_at=100),
    "of format 1": "cp v1.db disk/runs.db",
    "of format 2": "cp v2.db disk/runs.db",
}


@pytest.mark.parametrize("make", [*STORES.values(), host(padding=16000)], ids=[*STORES, "that filled the disk itself"])
def test_a_run_is_removed_from_a_full_disk_and_its_space_comes_back(on_a_small_disk, make):
    # An earlier release kept no reserve, so its user has to free a little: too little to migrate the store.
    is_old = make.startswith("cp ")
    some_room = "truncate -s -160K disk/filler;" if is_old else ""
    before, readable, after, free = on_a_small_disk(f"{make}; {FILL}; {some_room} {LOOK} remove")
    assert (after, readable) == (before - 1, True)
    # More than the reserve, which was an eighth of the disk.
    assert free > (0 if is_old else 512 << 10)


def test_with_no_reserve_and_no_free_block_a_removal_is_refused_and_nothing_is_lost(on_a_small_disk):
    removal = f"{LOOK} remove 2>&1 | grep -q 'check the free space'"
    assert on_a_small_disk(f"{STORES['of format 2']}; {FILL}; {removal}; {LOOK}")[:3] == [3, True, 3]


@pytest.mark.parametrize("make", STORES.values(), ids=STORES)
def test_a_store_on_a_read_only_mount_is_read_whole(on_a_small_disk, make):
    count, readable, *_ = on_a_small_disk(f"{make}; mount -o remount,ro,bind disk; {LOOK}")
    assert (count > 0, readable) == (True, True)
