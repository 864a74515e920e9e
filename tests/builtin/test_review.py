"""The built-in `review`, on real repositories in a real workspace."""

import json
import re

import pytest

from tests.support.repositories import git, make_repository

ODD_NAMES = ["a b.py", "it's.py", 'say "x".py', "two\nlines.py", "-rf", "$(touch hit).py", "名.py", ":(top)x"]


@pytest.fixture
def project(tmp_path):
    files = {"app.py": "".join(f"line {n}\n" for n in range(1, 41)), "old.py": "moved\n" * 9, "gone.py": "bye\n"}
    return make_repository(tmp_path / "project", files | {"link": "plain\n", ".gitignore": "*.log\n"})


def commit(project, name):
    (project / name).write_text(f"{name}\n")
    git(project, "add", name)
    git(project, "commit", "-qm", name)


async def test_uncommitted_work_of_every_kind_is_reviewed_or_named(run, project):
    app = project / "app.py"
    app.write_text(app.read_text().replace("line 30", "changed\rdiff --git a/x b/x"))
    git(project, "mv", "old.py", "new.py")
    (project / "gone.py").unlink()
    (project / "link").unlink()
    (project / "link").symlink_to("app.py")
    (project / "logo.png").write_bytes(b"\x89\0\1")
    (project / "big.txt").write_text("0123456789\n" * 100_000)
    (project / "min.js").write_text("x" * 70_000)
    (project / "debug.log").write_text("ignored\n")
    for number, name in enumerate(ODD_NAMES):
        (project / name).write_text(f"odd {number}\n")

    result = await run("review", project)

    assert sorted(result.value["reviewed"]) == sorted(["app.py", "new.py", "gone.py", "link", *ODD_NAMES])
    assert [entry["file"] for entry in result.value["unchecked"]] == ["big.txt", "logo.png", "min.js"]
    assert result.value["summary"].startswith("Reviewed 12 of 15 changed files in the uncommitted work.")
    shown = {
        json.loads(name): text for name, text in re.findall(r'(?s)File (".*?"):\n(.*?)(?=\nFile "|$)', run.prompts)
    }
    assert all(f"\n1\t+odd {number}\n" in shown[name] for number, name in enumerate(ODD_NAMES))
    assert ("\n30\t+changed" in shown["app.py"], "rename from old.py" in shown["new.py"]) == (True, True)
    assert ("\t-bye" in shown["gone.py"], "\t+app.py" in shown["link"]) == (True, True)
    assert [request.agent_type for request in run.requests] == ["flowcage:reader"]
    assert result.changes.files == ()


async def test_with_nothing_uncommitted_it_takes_the_branch_from_where_it_forked(run, project):
    git(project, "update-ref", "refs/remotes/origin/main", "HEAD")
    commit(project, "unpushed.py")
    assert (await run("review", project)).value["reviewed"] == ["unpushed.py"]
    git(project, "checkout", "-qb", "topic")
    commit(project, "topic.py")
    git(project, "checkout", "-q", "main")
    commit(project, "later.py")
    git(project, "checkout", "-q", "topic")
    assert (await run("review", project)).value["reviewed"] == ["topic.py"]
    (project / "draft.py").write_text("draft\n")
    assert (await run("review", project)).value["reviewed"] == ["draft.py"]
    chosen = await run("review", project, args={"base": "origin/main", "paths": ["**/*.py", "!topic.py"]})
    assert chosen.value["reviewed"] == ["draft.py", "unpushed.py"]


async def test_an_empty_diff_costs_nothing_and_says_so(run, project):
    assert (await run("review", project)).value["summary"].startswith("Nothing was reviewed")
    assert run.requests == []


async def test_missing_history_is_never_taken_for_an_empty_diff(run, project):
    (project / "part").mkdir()
    git(project, "checkout", "-qb", "topic")
    for name in ("part/a.py", "b.py", "c.py"):
        commit(project, name)
    assert "top of a git repository" in (await run("review", project / "part")).error
    assert "raise `history`" in (await run("review", project, workspace={"history": 1})).error
    git(project, "branch", "-D", "main")
    assert "no main branch" in (await run("review", project)).error


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"bsae": "main"}, "unknown argument bsae"),
        ({"base": "--all"}, "base is not a name"),
        ({"base": "x'; touch hit; echo '$(touch hit)"}, "no commit that HEAD shares"),
        ({"paths": ["app.py", "ap.py"]}, "ap.py' did not match"),
    ],
)
async def test_a_bad_argument_stops_it_before_any_child(run, project, args, said):
    result = await run("review", project, args=args)
    assert said in result.error
    assert (run.requests, result.changes.files if result.changes else ()) == ([], ())


async def test_a_large_diff_is_split_and_one_beyond_the_limit_is_refused(run, project):
    (project / "long.py").write_text("".join(f"value_{n} = {n}\n" for n in range(1, 8001)))
    assert (await run("review", project)).value["reviewed"] == ["long.py"]
    assert len(run.requests) == 4
    assert sorted(map(int, re.findall(r"^(\d+)\t\+value_\1 ", run.prompts, re.M))) == list(range(1, 8001))
    refused = await run("review", project, limits={"max_value_bytes": 400_000}, workspace={"max_output_bytes": 1000})
    assert ("too large to review at once" in refused.error, run.requests) == (True, [])


async def test_a_failed_child_is_neither_a_clean_file_nor_a_refutation(run, project):
    for name in ("a.py", "b.py"):
        (project / name).write_text("x = 1\n" * 4000)
    verdicts = {1: "refuted", 2: "confirmed", 3: None, 4: "confirmed"}

    async def answer(request):
        if request.phase == "Challenge":
            verdict = verdicts[int(request.label.removeprefix("a.py:"))]
            return verdict and {"verdict": verdict, "reason": "because"}
        found = [
            {"file": "a.py", "line": n, "severity": "high" if n == 4 else "low", "scenario": "s"} for n in verdicts
        ]
        return {"findings": found} if request.label == "from a.py" else None

    result = await run("review", project, answer)
    lines = {key: [each["line"] for each in result.value[key]] for key in ("confirmed", "undecided", "refuted")}
    assert lines == {"confirmed": [4, 2], "undecided": [3], "refuted": [1]}
    assert result.value["unchecked"] == [{"file": "b.py", "reason": "its reviewer failed"}]
    assert (result.value["reviewed"], result.losses) == (["a.py"], 2)
