"""Cut connections, restarts, and hosts that die or freeze."""

import asyncio
import itertools
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, closing, contextmanager

import pytest
from anyio.to_thread import run_sync

from flowcage import AgentReply, Engine, ProcessSandbox, Runs, RunStore
from flowcage.seam.clock import Clock
from flowcage.seam.spending import Charge
from flowcage.store.lease import Commit, commit_all
from flowcage.store.spend import add_to_scope
from flowcage.testing import EventRecorder, ScriptedProvider
from tests.support.bench import meddle, refused
from tests.support.engines import META, echo, never, until
from tests.support.postgres import Cable, running_postgres
from tests.support.processes import runner_groups
from tests.support.stores import all_runs, begin

THREE = "return [await agent('a'), await agent('held'), await agent('c')]"


@pytest.fixture
def cable(postgres):
    with closing(Cable(postgres)) as cable:
        yield cable


def cut_once(cable, at, when):
    seen = itertools.count()
    cable.meddle = lambda data: when if at in data and next(seen) == 0 else None
    return lambda: next(seen) > 0


@pytest.mark.parametrize("at", [b"BEGIN", b"INSERT INTO scopes", b"COMMIT\0"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_transaction_takes_effect_once_wherever_its_connection_is_cut(cable, postgres_url, at, when):
    store = RunStore(cable.carry(f"{postgres_url}&sslmode=disable"))
    meddle(store, "INSERT INTO scopes VALUES ('s', 1)")
    was_cut = cut_once(cable, at, when)

    def add_ten(connection):
        add_to_scope(connection, "s", 10)
        return connection.execute("SELECT cost FROM scopes").fetchone()

    assert store.database.write(add_ten) == (11,)
    assert was_cut()
    assert meddle(store, "SELECT cost FROM scopes") == [(11,)]


def test_a_cut_transaction_runs_again_on_what_others_have_changed_meanwhile(cable, postgres_url):
    store, other = RunStore(cable.carry(f"{postgres_url}&sslmode=disable")), RunStore(postgres_url)
    meddle(store, "INSERT INTO scopes VALUES ('s', 1)")
    cut_once(cable, b"UPDATE scopes", "before")

    def add_one(connection):
        [cost] = connection.execute("SELECT cost FROM scopes").fetchone()
        meddle(other, "UPDATE scopes SET cost = 5")
        connection.execute("UPDATE scopes SET cost = ?", (cost + 1,))

    store.database.write(add_one)
    assert meddle(store, "SELECT cost FROM scopes") == [(6,)]


def test_a_reservation_is_made_anew_if_the_scope_spent_while_its_connection_was_cut(cable, postgres_url):
    store, other = RunStore(cable.carry(f"{postgres_url}&sslmode=disable")), RunStore(postgres_url)
    lease, cuts = begin(store.within("s")), []

    def cut_and_spend(data):
        if b"INSERT INTO spend" in data and not cuts:
            cuts.append(data)
            return "before"
        if b"INSERT INTO scopes" in data and len(cuts) == 1:
            cuts.append(meddle(other, "INSERT INTO scopes VALUES ('s', 9)"))
        return None

    cable.meddle = cut_and_spend
    assert lease.take_from_scope(10, 1, Charge("m", 5, in_flight=True), 0.5) == 1
    assert meddle(other, "SELECT cost FROM scopes") == [(10,)]
    lease.release()


@pytest.mark.parametrize("state", ["57014", "53200", "25006"])
def test_an_error_that_passes_is_waited_out(postgres_url, state):
    store = RunStore(postgres_url)
    meddle(store, "CREATE SEQUENCE tries")
    meddle(store, f"DO $$ BEGIN IF nextval('tries') < 3 THEN RAISE SQLSTATE '{state}'; END IF; END $$")
    assert meddle(store, "SELECT nextval('tries')") == [(4,)]


def test_a_server_that_falls_silent_is_left_for_a_new_connection(cable, postgres_url):
    store = RunStore(cable.carry(f"{postgres_url}&sslmode=disable"), clock=Clock(lock_wait=1))
    meddle(store, "INSERT INTO scopes VALUES ('s', 1)")
    was_lost = cut_once(cable, b"UPDATE scopes", "swallow")
    assert meddle(store, "UPDATE scopes SET cost = cost + 1 RETURNING cost") == [(2,)]
    assert was_lost()


def test_a_holder_that_froze_inside_a_transaction_loses_its_run_and_writes_nothing(postgres_url):
    frozen, other = RunStore(postgres_url), RunStore(postgres_url)
    lease, taken = begin(frozen), []

    def freeze(connection):
        lease.lock.confirm(connection)
        connection.execute("UPDATE runs SET status = 'error'")
        meddle(other, "UPDATE holds SET until = now()")
        taken.append(begin(other, lease.run_id, if_due=True))

    with refused("RUN_ACTIVE", "taken over"):
        frozen.database.write(freeze)
    assert commit_all(frozen.database, {lease: Commit()})[lease].code == "RUN_ACTIVE"
    lease.release()
    assert other.get(lease.run_id).status == "running"
    taken[0].release()


@asynccontextmanager
async def run_with_a_held_child(url, lease_seconds):
    """Gives the engine, the run, its model and a function that lets the child answer."""
    go_on, began = asyncio.Event(), asyncio.Event()

    async def held(request):
        began.set()
        await go_on.wait()
        return AgentReply(text="held")

    model, heard = ScriptedProvider({"held": held, "": echo}), EventRecorder()
    async with (
        Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=url) as engine,
        engine.work(lease_seconds=lease_seconds),
    ):
        engine.subscribe(heard)
        run = await engine.start(THREE, meta=META)
        await began.wait()
        yield engine, run, model, go_on.set
        assert (await run.result()).value == ["a", "held", "c"]
        stored = [event async for event in engine.runs().events(run.id)]
    assert [event.number for event in stored] == list(range(1, len(stored) + 1))
    assert (stored[-1].attempt, heard.events[-1].stop_reason) == (1, "completed")


@pytest.mark.postgres
async def test_a_restart_within_the_lease_only_pauses_a_run(caplog):
    caplog.set_level("INFO", "flowcage")
    with running_postgres() as server:
        async with run_with_a_held_child(server.new_url(), 60) as (_, _, model, answer):
            server.stop(crash=True)
            answer()
            await until(lambda: "waiting for the run store" in caplog.text)
            await run_sync(server.start)
    assert [request.prompt for request in model.requests] == ["a", "held", "c"]


@pytest.mark.slow
async def test_a_host_that_is_cut_off_for_longer_stops_the_run_and_goes_on_with_it_later(cable, postgres_url, caplog):
    async with run_with_a_held_child(cable.carry(postgres_url), 5) as (_, _, model, answer):
        cable.meddle = lambda data: "before"
        await until(lambda: "stopped here" in caplog.text and not runner_groups())
        answer()
        cable.meddle = lambda data: None
    assert [request.prompt for request in model.requests] == ["a", "held", "held", "c"]


@pytest.mark.slow
async def test_outages_do_not_count_towards_giving_a_run_up(cable, postgres_url, caplog):
    store = RunStore(postgres_url)
    async with run_with_a_held_child(cable.carry(postgres_url), 5) as (_, _, _, answer):
        await until(lambda: list(store.calls(all_runs(store)[0].id)))
        meddle(store, "UPDATE runs SET crashes = 2, progress = 1")
        cable.meddle = lambda data: "before"
        await until(lambda: "stopped here" in caplog.text and not runner_groups())
        answer()
        cable.meddle = lambda data: None
    # 1 if the worker looked only after the host had denied the crash.
    assert meddle(store, "SELECT crashes FROM runs") in ([(0,)], [(1,)])


@pytest.mark.slow
@pytest.mark.parametrize("when", ["while it runs", "once it has stopped"])
async def test_a_cancel_during_an_outage_holds(cable, postgres_url, caplog, when):
    model, heard = ScriptedProvider({"held": never, "": echo}), EventRecorder()
    async with (
        Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=cable.carry(postgres_url)) as engine,
        engine.work(lease_seconds=5),
    ):
        engine.subscribe(heard)
        run = await engine.start(THREE, meta=META)
        await heard.wait_for("workflow/agent-start", seq=2)
        cable.meddle = lambda data: "before"
        await until(lambda: when == "while it runs" or "stopped here" in caplog.text)
        run.cancel("enough")
        assert (await run.result()).stop_reason == "cancelled"
        await until(lambda: not engine._worker._writer.leases)
        cable.meddle = lambda data: None
        assert "enough" in (await Runs(postgres_url).wait(run.id)).error


HOST = f"""
import asyncio, sys
from flowcage import AgentReply, Engine, ProcessSandbox

async def model(request):
    print(request.prompt, flush=True)
    try:
        await asyncio.sleep(1000 * (request.prompt == "held"))
    except asyncio.CancelledError:
        print("stopped", flush=True)
        raise
    return AgentReply(text="old " + request.prompt)

async def main():
    async with Engine({{"m": model}}, sandbox=ProcessSandbox(warm=0), store=sys.argv[1]) as engine:
        async with engine.work(lease_seconds=5):
            print((await engine.run({THREE!r}, meta={META!r})).value, flush=True)

asyncio.run(main())
"""


@contextmanager
def other_host(url):
    with subprocess.Popen([sys.executable, "-c", HOST, url], stdout=subprocess.PIPE, text=True) as host:
        try:
            assert [host.stdout.readline(), host.stdout.readline()] == ["a\n", "held\n"]
            yield host
        finally:
            host.kill()


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_the_run_of_a_dead_or_frozen_host_goes_on_here(postgres_url, fault):
    model, runs = ScriptedProvider({"": echo}), Runs(postgres_url)
    with other_host(postgres_url) as host:
        async with Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=postgres_url) as engine, engine.work():
            host.send_signal(fault)
            [record] = await runs.list()
            assert (await runs.wait(record.id)).value == ["old a", "held", "c"]
        events = [event async for event in runs.events(record.id)]
        if fault == signal.SIGSTOP:
            host.send_signal(signal.SIGCONT)
            # Its caller gets the result that the other host reached.
            assert host.stdout.read().splitlines() == ["stopped", "['old a', 'held', 'c']"]
    assert [request.prompt for request in model.requests] == ["held", "c"]
    assert [event async for event in runs.events(record.id)] == events
