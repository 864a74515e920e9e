"""Seeded scripts, edited and interrupted at random: the value and the patch are those of one undisturbed run.

Branches that run in parallel share only a file that they append to, so a script has one right value.
`FLOWCAGE_TEST_SEEDS=500` runs more of them.
"""

import asyncio
import copy
import itertools
import json
import os
import random
import sys
from pathlib import Path

import pytest

from flowcage import Runs
from flowcage.testing.model_server import ModelServer
from tests.support.file_jobs import HEADER, call, drive, model_child
from tests.support.model_children import clear_model_environment
from tests.support.repositories import make_repository

pytestmark = pytest.mark.slow

KINDS = ("model", "function", "command")
SEEDS = int(os.environ.get("FLOWCAGE_TEST_SEEDS", "12"))
FILES = {".gitignore": "built/\n", "shared.txt": "", "list.txt": "END\n", "top.txt": "first\n", "spare.txt": "spare\n"}
EVERYTHING = """for file in *.txt built/* ~/own-* /tmp/own-*; do echo $file; sort $file; done 2>&1
ls -d empty-* 2>&1; git log --format=%s | grep ^w | sort"""


class Writer:
    """Makes scripts as trees, whose steps are dicts, and edits them."""

    def __init__(self, chance, kind, signals, *, has_threads):
        self.has_threads = has_threads
        self.chance, self.kind, self.signals, self.numbers = chance, kind, signals, itertools.count()

    def action(self, own, is_alone):
        word, seen = f"w{next(self.numbers)}", self.chance.choice(["top", own])
        place = self.chance.choice([f"built/{own}", f"~/own-{own}", f"/tmp/own-{own}"])
        choices = [
            ["sh", f"echo {word} >> {own}.txt"],
            ["sh", f"echo {word} >> shared.txt"],
            ["write", f"{own}.txt", f"{word}\n"],
            ["read", f"{seen}.txt"],
            ["sh", f"cat {seen}.txt built/{seen} ~/own-{seen} 2>/dev/null; true"],
            ["sh", f"mkdir -p built && echo {word} >> {place}"],
            ["sh", f"cat {place} >> {own}.txt 2>/dev/null; true"],
            ["sh", f"mkdir -p empty-{own}"],
            ["noisy", f"sleep 0.0{self.chance.randrange(6)}"],
        ]
        if is_alone:
            choices += [
                ["sh", f"git add -A && git commit -q --allow-empty -m {word}"],
                ["sh", "sort shared.txt"],
                ["sh", "rm -rf spare.txt built/top"],
                ["list"],
            ]
        return self.chance.choice(choices)

    def call(self, own, *, is_alone=False):
        kind = self.chance.choice([self.kind, self.kind, "sh"])
        actions = [self.action(own, is_alone) for _ in range(self.chance.randint(1, 3))]
        if kind in ("model", "function") and self.chance.random() < 0.2:
            actions.append(["edit", "list.txt", "END", f"w{next(self.numbers)}\nEND"])
        if kind != "sh" and self.chance.random() < 0.3:
            actions.insert(self.chance.randint(0, len(actions)), [self.chance.choice(["flaky", "flaky", "fail"])])
        return {"call": kind, "own": own, "actions": [["sh", f": {next(self.numbers)}"], *actions]}

    def step(self):
        roll, name = self.chance.random(), f"b{next(self.numbers)}"
        if roll < 0.35:
            return self.call("top", is_alone=True)
        if roll < 0.7:
            names = [f"{name}-{number}" for number in range(self.chance.randint(2, 4))]
            return {"parallel": [[self.call(own) for _ in range(self.chance.randint(1, 2))] for own in names]}
        if roll < 0.82:
            return {"worktrees": [self.in_worktree(f"{name}-{number}") for number in range(2)]}
        return {"ask": name} if roll < 0.92 else {"check": True}

    def in_worktree(self, own):
        actions = [
            ["sh", f"mkdir -p built && echo w{next(self.numbers)} >> built/{own}"],
            ["sh", f"cat top.txt built/top built/{own} >> {own}.txt 2>/dev/null; true"],
            *[["flaky"]] * (self.chance.random() < 0.3),
            ["sh", f"cat built/{own} >> {own}.txt; git symbolic-ref --short HEAD"],
        ]
        return {"call": self.kind, "own": own, "actions": actions}

    def edited(self, steps):
        steps = copy.deepcopy(steps)
        branches = [branch for step in steps for branch in step.get("parallel", ()) if branch]
        where = self.chance.choice([steps, steps, *branches])
        place, how = self.chance.randrange(len(where)), self.chance.choice(["drop", "change", "add", "move"])
        new = self.step() if where is steps else self.call(where[place]["own"])
        if how == "move":
            where.insert(self.chance.randrange(len(where)), where.pop(place))
        else:
            where[place : place + (how != "add")] = [new] * (how != "drop")
        return steps

    def script(self, steps):
        def called(step, **options):
            if not (self.has_threads and step["call"] == "model"):
                return call(step["call"], step["actions"], self.signals, **options)
            if options:
                # What is ignored goes with a worktree, so the second call builds anew.
                first = call("model", step["actions"][:2], thread=step["own"], **options)
                return f"{first}.then(() => {call('model', step['actions'], thread=step['own'])})"
            return call("model", [["recall"], *step["actions"]], thread=step["own"])

        def text(step):
            if "call" in step:
                return f"await {called(step)}"
            if "parallel" in step:
                thunks = (f"async () => [{', '.join(map(text, branch))}]" for branch in step["parallel"])
                return f"await parallel([{', '.join(thunks)}])"
            if "worktrees" in step:
                thunks = (f"() => {called(each, isolation='worktree')}" for each in step["worktrees"])
                return f"await merge(await parallel([{', '.join(thunks)}]))"
            return f"await ask('{step['ask']}')" if "ask" in step else f"(await sh({json.dumps(EVERYTHING)})).stdout"

        merge = """const merge = async (branches) => {
            const codes = []
            for (const branch of branches.filter(Boolean)) codes.push((await sh(`git merge -q -m merged ${branch}`)).exitCode)
            return codes
        }\n"""  # noqa: E501
        return HEADER + merge + "return [\n" + ",\n".join(map(text, steps)) + "\n]"


def outcome(result):
    """The value, and the patch's lines. Those of a file that is appended to in parallel come in any order."""
    assert result.stop_reason == "completed", result.error
    lines = result.changes.patch.decode().splitlines()
    files = itertools.accumulate(lines, lambda file, line: line if line.startswith("diff ") else file)
    changes = [(file, line) for file, line in zip(files, lines, strict=True) if not line.startswith("index ")]
    in_any_order = ("shared.txt", "list.txt")
    return result.value, sorted(changes, key=lambda pair: pair if pair[0].endswith(in_any_order) else pair[:1])


def make_place(folder):
    make_repository(folder / "project", FILES)
    (folder / "signals").mkdir()


async def attempt(folder, *arguments):
    if arguments[-2] != "kill":
        return await drive(folder, *arguments)
    words = ["-m", "tests.support.file_jobs", json.dumps([str(folder), *arguments])]
    host = await asyncio.create_subprocess_exec(sys.executable, *words, cwd=Path(__file__).parents[2])
    assert await host.wait() in (0, -9)
    return (folder / "id").read_text(), None


@pytest.mark.parametrize(
    ("seed", "has_threads"), [*((seed, False) for seed in range(SEEDS)), *((seed, True) for seed in range(SEEDS // 2))]
)
async def test_a_disturbed_run_ends_as_a_fresh_one(bubblewrap, tmp_path, monkeypatch, seed, has_threads):
    clear_model_environment(monkeypatch)
    if seed % 4 == 3:
        # As in a project with many dependencies, where most scans of them are put off.
        monkeypatch.setattr("flowcage.engine.files.recording._QUICK_SCAN_SECONDS", 0)
    chance, signals = random.Random(seed), tmp_path / "signals"
    kind = "model" if has_threads else KINDS[seed % 3]
    writer = Writer(chance, kind, signals, has_threads=has_threads)
    versions = [[writer.step() for _ in range(chance.randint(3, 5))] + [{"check": True}] * (chance.random() < 0.7)]
    for _ in range(chance.randint(0, 2)):
        versions.append(chance.choice([writer.edited(versions[-1]), writer.edited(versions[-1]), *versions]))
    make_place(tmp_path)
    with ModelServer(model_child(signals)) as server:
        run_id = None
        for number, steps in enumerate(versions, 1):
            is_last, script = number == len(versions), writer.script(steps)
            (signals / "outage").unlink(missing_ok=True)
            if not is_last and chance.random() < 0.6:
                (signals / "outage").touch()
            for turn in itertools.count():
                how = chance.choice([None, "kill", "leave", "drain", "cancel"]) if turn < 2 else None
                given, script = script, None
                print(f"version {number}, {how}:\n{given or 'the same attempt'}")
                run_id, result = await attempt(tmp_path, kind, server.url, run_id, given, how, chance.randint(2, 22))
                status = (await Runs(tmp_path / "runs.db").get(run_id)).status
                if status == "cancelled" or (status == "interrupted" and chance.random() < 0.3):
                    if not is_last:
                        break
                    script = writer.script(steps)
                elif result is not None:
                    break
        _, fresh = await drive(tmp_path, kind, server.url, None, writer.script(versions[-1]), None, 0)
    print(outcome(result), outcome(fresh), sep="\n")
    assert outcome(result) == outcome(fresh)
