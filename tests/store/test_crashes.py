"""Real hosts that are killed, share a store, or fill their disk."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flowcage.store.run_store import RunStore
from tests.store.host import attempt
from tests.support.bench import sql
from tests.support.stores import all_runs

pytestmark = pytest.mark.slow
HOST = [sys.executable, str(Path(__file__).with_name("host.py"))]
# Each call has two events and a reply.
STEPS = 600


def launch(store, **options):
    return subprocess.Popen([*HOST, str(store), json.dumps(options)], stdout=subprocess.PIPE, text=True)


def read(output):
    """The prompts that reached the model, and the result of each attempt that had one."""
    lines = [json.loads(line) for line in output.splitlines()]
    return [line["asked"] for line in lines if "asked" in line], [line["result"] for line in lines if "result" in line]


def finish(host):
    asked, [result] = read(host.communicate()[0])
    assert host.returncode == 0
    return asked, result


def kill(store, **options):
    """Returns the prompts whose replies were committed."""
    host = launch(store.path, **options)
    host.communicate()
    assert host.returncode == -signal.SIGKILL
    [run] = all_runs(store)
    assert run.status == "interrupted"
    return {call.prompt for _, call in store.calls(run.id) if call.reply_json}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    asked, result = finish(launch(tmp_path_factory.mktemp("whole"), seed=-1))
    assert (len(asked), len(set(result["value"]))) == (200, 50)
    return result["value"]


@pytest.mark.parametrize("seed", range(20))
async def test_a_killed_host_resumes_to_the_same_value_with_no_committed_call_repeated(
    tmp_path, capsys, seed, uninterrupted
):
    store = RunStore(tmp_path)
    # One point in each twentieth of the run.
    point = seed * STEPS // 20 + random.Random(seed).randint(1, STEPS // 20)
    committed = kill(store, seed=seed, kill_at=point)
    # All but the children that had a slot.
    assert len(committed) >= point // 3 - 16
    await attempt(store.path, seed=seed + 100)
    asked, [result] = read(capsys.readouterr().out)
    assert result["value"] == uninterrupted
    assert committed.isdisjoint(asked)
    assert (result["agents_reused"], result["agents_ran"]) == (len(committed), 200 - len(committed))
    assert sql(store.path, "PRAGMA integrity_check") == [("ok",)]


def test_resumes_may_be_killed_too(tmp_path, uninterrupted):
    store = RunStore(tmp_path)
    # The second dies while it is still replaying.
    for seed, point in enumerate([200, 40, 350]):
        committed = kill(store, seed=seed, kill_at=point)
    asked, result = finish(launch(store.path, seed=9))
    assert (result["value"], len(asked)) == (uninterrupted, 200 - len(committed))


def test_several_processes_create_and_share_one_store(tmp_path, uninterrupted):
    store = RunStore(tmp_path / "new" / "runs.db")
    hosts = [launch(store.path, seed=seed, fresh=True) for seed in range(4)]
    assert [finish(host)[1]["value"] for host in hosts] == [uninterrupted] * 4
    assert [(run.status, len(list(store.calls(run.id)))) for run in all_runs(store)] == [("completed", 200)] * 4


def test_a_full_disk_stops_the_run_and_it_resumes_once_there_is_room(tmp_path, uninterrupted):
    namespace = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = f"mount -t tmpfs -o size=1m tmpfs '{tmp_path}'"
    if sys.platform != "linux" or subprocess.run([*namespace, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk in a private namespace here")
    grow = f"mount -t tmpfs -o remount,size=64m tmpfs '{tmp_path}'"
    host = [*HOST, str(tmp_path), json.dumps({"seed": 1, "padding": 4000})]
    done = subprocess.run([*namespace, f'{mount}; "$@"; {grow}; "$@"', "sh", *host], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, (stopped, resumed) = read(done.stdout)
    assert stopped["error_code"] == "STORE_FAILED"
    assert "disk is full): check the free space" in stopped["error"]
    assert [text.strip() for text in resumed["value"]] == uninterrupted
    # Only the children that had a slot at that moment were paid for twice.
    assert 0 < resumed["agents_reused"] >= stopped["agents_ran"] - 16
