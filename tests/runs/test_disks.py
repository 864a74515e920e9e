"""Who frees the disk of a run that has no owner. The disks are made up; tests/workspace/test_cli.py has real ones."""

import pytest

from flowcage import Engine, Runs, RunStore, WorkflowError
from flowcage.runs import disks
from flowcage.seam.errors import unavailable
from flowcage.seam.events import LogEvent
from flowcage.seam.log import DiskCreated
from flowcage.store.crashes import MOST_CRASHES
from flowcage.store.events import event_row
from flowcage.store.lease import Commit, SuspensionRecord, commit_all
from flowcage.store.log import entry_row
from tests.support.bench import meddle
from tests.support.engines import echo, until
from tests.support.memory_runner import MemorySandbox
from tests.support.stores import begin

DAY = 86400


class Machine:
    def __init__(self, store):
        self.store, self.runs, self.names, self.is_broken = store, Runs(store), set(), False

    def disk_for(self, run_id, store=None, number=0):
        name = f"{store or self.store.database.identity}-{run_id}-{number:012}"
        self.names.add(name)
        return name

    def run(self, state="waiting", *, idle=0, due_at=None):
        """Gives its lease and its disk's name."""
        lease = begin(self.store)
        name, then = self.disk_for(lease.run_id), self.store.clock.now() - idle
        entry = entry_row(lease.run_id, 1, 1, then, DiskCreated({"kind": "local", "name": name}), "", None)
        event = event_row(lease.run_id, 1, 1, then, LogEvent, None, {"message": ""})
        ending = SuspensionRecord("suspended", due_at) if state == "waiting" else None
        commit_all(self.store.database, {lease: Commit([entry], [event], ending=ending)})
        if state != "live":
            lease.release()
        return lease, name

    async def remove(self, disk):
        if self.is_broken:
            raise unavailable("it is busy")
        self.names.discard(disk["name"])

    def listed(self):
        return [{"kind": "local", "name": name} for name in self.names]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(RunStore(tmp_path))
    monkeypatch.setattr(disks, "_remove", machine.remove)
    return machine


async def test_cancelling_or_removing_a_run_frees_its_disk_or_says_that_prune_will(machine, caplog):
    (cancelled, _), (removed, _), (stuck, stuck_disk), (live, live_disk) = map(machine.run, [*["waiting"] * 3, "live"])
    await machine.runs.cancel(cancelled.run_id[:8])
    await machine.runs.remove(removed.run_id[:8])
    await machine.runs.cancel(live.run_id)
    with pytest.raises(WorkflowError):
        await machine.runs.remove(live.run_id)
    machine.is_broken = True
    await machine.runs.remove(stuck.run_id)
    assert machine.names == {stuck_disk, live_disk}
    assert "(it is busy); `flowcage prune` will" in caplog.text
    live.release()


async def test_prune_takes_only_what_no_run_of_this_store_needs(machine):
    (waiting, kept), (live, in_use), (_, interrupted), (ended, _) = map(
        machine.run, ["waiting", "live", "interrupted", "waiting"]
    )
    machine.store.request_cancel(ended.run_id, "")
    machine.disk_for("0" * 16), machine.disk_for(waiting.run_id, number=1)
    needed = {kept, in_use, machine.disk_for(live.run_id, number=1), machine.disk_for(ended.run_id, "0" * 8)}
    # One scope's engine must not take the others' runs for gone.
    async for _ in disks.prune_disks(machine.store.within("north"), machine.listed(), interrupted=False):
        pass
    assert machine.names == {*needed, interrupted}
    outcomes = [disk.outcome async for disk in machine.runs.prune(machine.listed())]
    assert (machine.names, sorted(outcomes)) == (needed, ["foreign", *["needed"] * 3, "removed"])
    live.release()


async def test_a_worker_frees_the_disks_of_old_idle_and_abandoned_runs(machine):
    (idle, _), (old, _), (crashing, _) = machine.run(idle=3 * DAY), machine.run(), machine.run("interrupted")
    needed = {machine.run(idle=DAY)[1], machine.run(idle=3 * DAY, due_at=2e10)[1]}
    machine.store.request_cancel(old.run_id, "")
    meddle(machine.store, f"UPDATE runs SET created_at = 1, crashes = {MOST_CRASHES}")
    meddle(machine.store, f"UPDATE attempts SET ended_at = 2 WHERE run_id = '{old.run_id}'")
    async with Engine({"m": echo}, sandbox=MemorySandbox(), store=machine.store) as engine, engine.work(keep_days=2):
        await until(lambda: machine.names == needed and machine.store.get(idle.run_id).status == "suspended")
    assert machine.store.get(crashing.run_id).status == "error"
