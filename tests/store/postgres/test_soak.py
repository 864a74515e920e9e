"""300 runs on three workers that share no file, while they are killed, frozen and drained and the database restarts.

pytest tests/store/postgres/test_soak.py --with soak -s      (FLOWCAGE_SOAK_SEED chooses the faults)
"""

import asyncio
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from anyio.to_thread import run_sync

from flowcage import Runs
from tests.support import soak_worker
from tests.support.bench import meddle
from tests.support.engines import META
from tests.support.postgres import running_postgres
from tests.support.soak_worker import LEASE_SECONDS, SHARE

pytestmark = [pytest.mark.opt_in("soak"), pytest.mark.postgres, pytest.mark.timeout(1800)]
RUNS, WIDTH = 300, 4
FAULTS = ("kill", "freeze", "drain", "kill", "restart", "freeze", "drain")
SCRIPT = f"""
const drafts = await pipeline([...Array({WIDTH}).keys()], (n) => agent(`${{args}}/${{n}}`), (draft) => agent(draft))
return [drafts, args % 10 ? null : await ask('Well?')]"""
# The database itself notes who wrote what, and how many runs a scope had. What is rolled back leaves no note.
AUDIT = """
CREATE TABLE writes (n serial, run_id text, epoch bigint, writer text, reply bytea, time float8);
CREATE FUNCTION note_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO writes SELECT nextval('writes_n_seq'), id, epoch, current_setting('application_name'),
        (to_jsonb(NEW) ->> 'body')::bytea, extract(epoch FROM clock_timestamp()) FROM runs WHERE id = NEW.run_id;
    RETURN NULL; END $$;
CREATE TRIGGER noted AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION note_write();
CREATE TRIGGER noted AFTER INSERT ON entries FOR EACH ROW WHEN (NEW.kind = 'outcome') EXECUTE FUNCTION note_write();
CREATE TABLE shares (running bigint);
CREATE FUNCTION note_share() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO shares SELECT count(*) FROM runs WHERE scope = NEW.scope AND status = 'running';
    RETURN NULL; END $$;
CREATE TRIGGER noted AFTER UPDATE ON runs FOR EACH ROW EXECUTE FUNCTION note_share()"""


@dataclass
class Request:
    pid: int
    time: float
    reply: str


@dataclass
class Fault:
    kind: str
    pids: list
    began: float
    ended: float = float("inf")


class Fleet:
    def __init__(self, server, url, folder, chance):
        self.server, self.url, self.folder, self.chance = server, url, folder, chance
        self.requests, self.faults, self.workers = defaultdict(list), [], []
        self._numbers = itertools.count()

    async def answer(self, reader, writer):
        """No two replies are alike."""
        if line := await reader.readline():
            pid, prompt = json.loads(line)
            self.requests[prompt].append(request := Request(pid, time.time(), f"{prompt}#{next(self._numbers)}"))
            await asyncio.sleep(random.Random(request.reply).uniform(0.05, 0.6))
            writer.write(request.reply.encode())
        writer.close()

    async def add_worker(self):
        home = tempfile.mkdtemp(dir=self.folder)
        self.workers.append(
            worker := await asyncio.create_subprocess_exec(
                *(sys.executable, soak_worker.__file__, self.url, str(self.port)),
                cwd=home,
                env={"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home},
                stdout=asyncio.subprocess.PIPE,
            )
        )
        assert await worker.stdout.readline() == b"serving\n"

    async def meet(self, kind):
        worker = self.chance.choice(self.workers)
        struck = self.workers if kind == "restart" else [worker]
        self.faults.append(fault := Fault(kind, [each.pid for each in struck], time.time()))
        if kind == "restart":
            await run_sync(lambda: self.server.stop(crash=True))
            await asyncio.sleep(self.chance.choice([0, LEASE_SECONDS * 1.5]))
            await run_sync(self.server.start)
        elif kind == "freeze":
            worker.send_signal(signal.SIGSTOP)
            await asyncio.sleep(LEASE_SECONDS * self.chance.uniform(0.6, 2))
            worker.send_signal(signal.SIGCONT)
        else:
            worker.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            assert await worker.wait() == (-signal.SIGKILL if kind == "kill" else 0)
            self.workers.remove(worker)
        fault.ended = time.time()
        if len(self.workers) < 3:
            await self.add_worker()


async def see_through(runs, fleet):
    kinds = itertools.cycle(FAULTS)
    while unfinished := [run for run in await runs.list(limit=RUNS) if run.ended_at is None]:
        for run in unfinished:
            for question in run.questions:
                await runs.answer(run.id, question.id, run.id)
        await asyncio.sleep(fleet.chance.uniform(1, 4))
        if len(unfinished) > RUNS // 10:
            await fleet.meet(next(kinds))


async def test_soak():
    chance = random.Random(seed := int(os.environ.get("FLOWCAGE_SOAK_SEED", "1")))
    with running_postgres() as server, tempfile.TemporaryDirectory() as folder:
        fleet, runs, began = Fleet(server, url := server.new_url(), folder, chance), Runs(url), time.time()
        ids = [(await Runs(runs.store, scope=f"t{n % 4}").submit(SCRIPT, meta=META, args=n)).id for n in range(RUNS)]
        server.sql(f"SET search_path = {url.rpartition('=')[2]}; {AUDIT}")
        async with await asyncio.start_server(fleet.answer, "127.0.0.1") as model:
            fleet.port = model.sockets[0].getsockname()[1]
            try:
                await asyncio.gather(*(fleet.add_worker() for _ in range(3)))
                await see_through(runs, fleet)
            finally:
                for worker in fleet.workers:
                    worker.kill()
                    await worker.wait()
        writes = meddle(runs.store, "SELECT run_id, epoch, writer, reply, time FROM writes ORDER BY n")
        stored_at = {json.loads(reply): when for *_, reply, when in writes if reply}
        stored = {reply.rpartition("#")[0]: reply for reply in stored_at}

        for n, run_id in enumerate(ids):
            expected = [[stored[stored[f"{n}/{child}"]] for child in range(WIDTH)], None if n % 10 else run_id]
            assert (await runs.wait(run_id)).value == expected
            events = [event async for event in runs.events(run_id)]
            assert [event.number for event in events] == list(range(1, len(events) + 1))
            heard = Counter(event.type for event in events)
            assert [heard[f"workflow/{kind}"] for kind in ("start", "agent-end", "end")] == [1, 2 * WIDTH, 1]
        assert len(stored) == len(stored_at) == len(fleet.requests) == RUNS * WIDTH * 2
        assert meddle(runs.store, "SELECT max(running) FROM shares") == [(SHARE,)]

    owners = defaultdict(list)
    for run_id, *owner, _, _ in writes:
        if owners[run_id][-1:] != [owner]:
            owners[run_id].append(owner)
    for turns in owners.values():
        assert all(before[0] < after[0] for before, after in itertools.pairwise(turns)), "two owners wrote at once"

    repeats = Counter()
    for prompt, requests in fleet.requests.items():
        # A drain excuses none, and any other fault one. A request that was on its way out arrives after the fault.
        excuses = [fault for fault in fleet.faults if fault.kind != "drain" and fault.began < stored_at[stored[prompt]]]
        for lost in (request for request in requests if request.reply != stored[prompt]):
            fault = next((one for one in excuses if lost.pid in one.pids and lost.time < one.ended + 1), None)
            assert fault, f"{prompt} was asked for again with no fault to blame: {requests} {fleet.faults}"
            excuses.remove(fault)
            repeats[fault.kind] += 1
    met = Counter(fault.kind for fault in fleet.faults)
    moved = sum(len({writer for _, writer in turns}) > 1 for turns in owners.values())
    print(
        f"\nseed {seed}, {time.time() - began:.0f} s: {dict(met)}; {moved} runs changed hosts; repeated {dict(repeats)}"
    )
    assert set(met) == set(FAULTS)
    assert repeats, "no fault met a child"
