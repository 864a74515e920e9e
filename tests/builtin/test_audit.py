"""The built-in `audit`, on real repositories in a real workspace."""

import json
import os
import re

import pytest

from tests.builtin.test_review import ODD_NAMES
from tests.support.repositories import git, make_repository


def shown(run):
    return sorted(json.loads(name) for name in re.findall(r'^File (".*"):$', run.prompts, re.M))


async def test_every_file_is_audited_or_named(run, tmp_path):
    texts = {name: f"odd {number}\n" for number, name in enumerate([*ODD_NAMES, "-", "tab\there", "12 x"])}
    others = {"empty": "", ".gitignore": "*.log\n"}
    project = make_repository(tmp_path / "p", texts | others | {"gone": "x\n", "big": "0123456789\n" * 100_000})
    (project / "gone").unlink()
    (project / "link").symlink_to("empty")
    (project / "logo.png").write_bytes(b"\x89\0\1")
    (project / "min.js").write_text("x" * 70_000)
    (project / os.fsdecode(b"latin\xe9")).write_text("x\n")
    for name in ("new", "debug.log", "kept.log"):
        (project / name).write_text("x\n")
    git(project, "add", "-f", "kept.log")

    result = await run("audit", project, args="What is odd? $(touch hit)")

    assert shown(run) == sorted([*texts, *others, "new", "kept.log"])
    assert all(f"File {json.dumps(name, ensure_ascii=False)}:\n1\t{texts[name][:-1]}" in run.prompts for name in texts)
    unchecked = sorted(entry["file"] for entry in result.value["unchecked"])
    assert unchecked == ["big", "gone", "latin\ufffd", "link", "logo.png", "min.js"]
    assert result.value["summary"] == "Audited 15 of 21 files. Findings in those: 0."
    assert (result.changes.files, run.requests[0].agent_type) == ((), "flowcage:reader")


async def test_paths_choose_the_files_of_any_folder(run, tmp_path):
    for name in ("src/a.py", "src/deep/b.py", "src/vendor/c.py", "src/d.md", "e.py", "[id].ts"):
        (tmp_path / "plain" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "plain" / name).write_text("x\n")
    paths = ["./src/**/*.py", "!src/vendor", "[id].ts"]
    await run("audit", tmp_path / "plain", args={"question": "Why?", "paths": paths})
    assert shown(run) == ["[id].ts", "src/a.py", "src/deep/b.py"]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (None, "there is no question"),
        ({"question": "Why?", "path": ["a"]}, "unknown argument path"),
        ({"question": "Why?", "paths": ["a", "'; touch hit #"]}, "a path matches no file"),
        ({"question": "Why?", "maxBatches": 1}, 'give fewer "paths", or "maxBatches": '),
    ],
)
async def test_a_bad_argument_stops_it_before_any_child(run, tmp_path, args, said):
    result = await run("audit", make_repository(tmp_path / "p", {"a": "line\n" * 20_000}), args=args)
    assert (said in result.error, run.requests) == (True, [])


@pytest.mark.slow
async def test_many_files_go_in_batches_and_a_failed_batch_is_named(run, tmp_path):
    files = {f"{'long/' * 20}file{n:04}.py": f"# {'.' * 200}\n  port = {n}\n" for n in range(1500)}
    project = make_repository(tmp_path / "p", files)

    async def answer(request):
        if request.phase == "Answer":
            return {"answer": "summed up"}
        names = request.schema["properties"]["findings"]["items"]["properties"]["file"]["enum"]
        return None if min(files) in names else {"findings": [{"file": n, "line": 2, "detail": "d"} for n in names]}

    value = (await run("audit", project, answer, args="Which ports?")).value
    failed = [entry["file"] for entry in value["unchecked"] if entry["reason"] == "its auditor failed"]
    assert failed
    assert failed + [finding["file"] for finding in value["findings"]] == list(files)
    assert (value["checked"], value["findings"][-1]["quote"]) == (1500 - len(failed), "port = 1499")
    *groups, last = [request.prompt for request in run.requests if request.phase == "Answer"]
    assert sum(prompt.count('"detail"') for prompt in groups) == len(value["findings"])
    assert (last.count("summed up"), value["answer"]) == (len(groups), "summed up")
    assert f"{len(failed)} files could not be audited" in last
    assert max(len(request.prompt) for request in run.requests) < 66_000


async def test_findings_outlast_a_failed_answer(run, tmp_path):
    async def answer(request):
        return {"findings": [{"file": "a", "line": 9, "detail": "d"}]} if request.phase == "Audit" else None

    value = (await run("audit", make_repository(tmp_path / "p", {"a": "x\n"}), answer, args="Why?")).value
    assert value["findings"] == [{"file": "a", "line": 9, "detail": "d", "quote": None}]
    assert (value["answer"], "There is no answer" in value["summary"]) == (None, True)
