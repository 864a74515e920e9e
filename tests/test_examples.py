"""The scripts in examples/, on the real engine."""

import sys
from pathlib import Path

import pytest

from flowcage import AgentFailed, AgentReply, Engine, ProcessSandbox
from flowcage.providers.command import CommandProvider
from flowcage.providers.dry_run import DryRunProvider
from flowcage.providers.model import ModelProvider
from flowcage.seam.agents import Usage
from flowcage.testing.model_server import Call, ModelServer
from tests.support.repositories import git, make_repository, worktrees

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
AUDIT_AGENT = [sys.executable, str(EXAMPLES / "audit_agent.py")]


async def run_example(name, provider, sandbox=None, **options):
    async with Engine({"child": provider}, sandbox=sandbox or ProcessSandbox(warm=0), project=EXAMPLES) as engine:
        return await engine.run((EXAMPLES / name).read_text(), **options)


def scripted(answer, requests):
    """A model that gives `answer(request)`, or fails if that is `None`. Each reply costs 100 tokens."""

    async def provider(request):
        requests.append(request)
        value, usage = answer(request), Usage(output_tokens=100)
        if value is None:
            raise AgentFailed(usage=usage)
        return AgentReply(structured=value, usage=usage) if request.schema else AgentReply(text=value, usage=usage)

    return provider


@pytest.mark.slow
async def test_the_audit_covers_this_repository(sandbox):
    result = await run_example("audit.js", CommandProvider(AUDIT_AGENT, cwd=ROOT), sandbox)
    assert (result.error, result.failures) == (None, ())
    files = [path for folder in ("client", "docs", "examples") for path in (ROOT / folder).rglob("*")]
    assert result.value["checked"] == len(["README.md", *(path for path in files if path.suffix in (".py", ".md"))])
    assert result.value["unchecked"] == []


async def test_the_audit_finds_real_faults(tmp_path):
    files = {
        "good.py": '"""Fine."""\n',
        "broken.py": '"""Broken."""\ndef f(:\n',
        "sloppy.py": "try:\n    pass\nexcept:\n    pass\n",
        "read me.md": "[a](good.py#x) [b](https://example.com) `[c](no)`\n```\n[d](no)\n```\n[e](gone.md)\n<<<<<<< a\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = await run_example("audit.js", CommandProvider(AUDIT_AGENT, cwd=tmp_path), args={"paths": ["."]})
    assert result.value["checked"] == 4
    assert [(f["file"], f["line"], f["rule"], f["quote"], f["confirmed"]) for f in result.value["findings"]] == [
        ("broken.py", 2, "syntax", "def f(:", True),
        ("read me.md", 6, "conflict-marker", "<<<<<<< a", True),
        ("read me.md", 5, "broken-link", "[e](gone.md)", True),
        ("sloppy.py", 1, "docstring", "try:", True),
        ("sloppy.py", 3, "bare-except", "except:", True),
    ]


@pytest.mark.parametrize("path", ["../outside.py", "link.py"])
async def test_the_audit_stays_inside_the_repository(tmp_path, path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "outside.py").write_text("private = 1\n")
    (tmp_path / "repo/link.py").symlink_to(tmp_path / "outside.py")
    result = await run_example("audit.js", CommandProvider(AUDIT_AGENT, cwd=tmp_path / "repo"), args={"paths": [path]})
    assert "could not list the files" in result.error
    assert f"{path} is not a file or folder inside" in result.failures[0].reason


@pytest.mark.slow
async def test_the_same_audit_runs_on_a_model(tmp_path):
    (tmp_path / "notes.md").write_text("[gone](gone.md)\n")
    finding = {"file": "notes.md", "line": 1, "rule": "broken-link", "detail": "gone.md is missing"}

    def model(request):
        if request.prompt.startswith("List"):
            return Call("structured_output", {"files": ["notes.md"]})
        if not request.tool_results:
            return Call("read_file", {"path": "notes.md"})
        if request.prompt.startswith("Read"):
            return Call("structured_output", {"findings": [finding]})
        return Call("structured_output", {"confirmed": "gone.md" in request.tool_results[0], "quote": "[gone]"})

    with ModelServer(model) as server:
        provider = ModelProvider("scripted", base_url=server.url, workspace=tmp_path)
        result = await run_example("audit.js", provider, args={"paths": ["."]})
    confirmed = finding | {"confirmed": True, "quote": "[gone]"}
    assert result.value == {"checked": 1, "unchecked": [], "findings": [confirmed]}


MIGRATING_AGENT = r"""
prompt=$(cat) module=$FLOWCAGE_LABEL
case $FLOWCAGE_PHASE in
Survey) echo '{"modules": ["whole.txt", "half.txt", "done.txt", "missing.txt"]}' ;;
Migrate)
    text=$(sed s/old/new/ "$module") || exit 1
    echo "$text" > "$module"
    branch=null
    if git -c user.name=T -c user.email=t@example.com -c commit.gpgsign=false commit -qam Migrate >&2; then
        branch=\"$(git branch --show-current)\"
    fi
    echo "{\"branch\": $branch, \"summary\": \"$text\"}" ;;
Review)
    range=$(echo "$prompt" | grep -o 'HEAD\.\.\.[a-z0-9/]*')
    if git diff "$range" | grep -q '^+.*old'; then echo '{"problems": ["old is left"]}'
    else echo '{"problems": []}'; fi ;;
esac
"""


async def test_the_migration_leaves_one_branch_for_each_changed_module(tmp_path):
    repository = make_repository(tmp_path, {"whole.txt": "old\n", "half.txt": "old old\n", "done.txt": "new\n"})
    provider = CommandProvider(["sh", "-c", MIGRATING_AGENT], cwd=repository)
    result = await run_example("migrate.js", provider, args={"change": "replace old with new"})
    assert [outcome["status"] for outcome in result.value] == ["ready", "needs work", "unchanged", "failed"]
    assert git(repository, "show", f"{result.value[0]['branch']}:whole.txt") == "new"
    assert git(repository, "diff", "--name-only", "main", result.value[1]["branch"]) == "half.txt"
    assert ((repository / "whole.txt").read_text(), git(repository, "status", "--porcelain")) == ("old\n", "")
    assert len(worktrees(repository)) == 2
    assert all(any(path in warning for warning in result.warnings) for path in worktrees(repository))


@pytest.mark.parametrize(("budget", "rounds", "answer"), [(2000, 6, "So."), (1000, 3, "So."), (50, 1, None)])
async def test_the_research_runs_until_its_budget_is_spent(budget, rounds, answer):
    def reply(request):
        if request.phase == "Write":
            return "So."
        fact = {"claim": f"fact {request.seq}", "source": "a.py"}
        return {"facts": [fact], "openQuestions": [f"question {request.seq}{letter}" for letter in "abc"]}

    requests = []
    result = await run_example("research.js", scripted(reply, requests), args="Why?", budget=budget)
    assert (result.value["rounds"], result.value["answer"]) == (rounds, answer)
    assert len(result.value["facts"]) == 1 + 3 * (rounds - 1)
    if answer:
        assert budget - 400 <= result.usage.output_tokens <= budget
        assert all(fact["claim"] in requests[-1].prompt for fact in result.value["facts"])


async def test_the_research_needs_a_budget():
    result = await run_example("research.js", DryRunProvider(), args="Why?")
    assert ("--budget" in result.error, result.agents_started) == (True, 0)


async def test_the_onboarding_guide_runs_a_saved_workflow_for_each_area():
    replies = {
        "map": {"folders": ["api", "db", "ui"]},
        "draft api": "The API.",
        "check api": {"mistakes": []},
        "draft db": "It uses MySQL.",
        "check db": {"mistakes": ["It is SQLite."]},
        "correct db": "It uses SQLite.",
        "draft ui": None,
        "guide": "Welcome.",
    }
    requests = []
    result = await run_example("onboarding.js", scripted(lambda request: replies[request.label], requests))
    assert result.value == {"guide": "Welcome.", "unchecked": [], "missing": ["ui"]}
    assert requests[-1].prompt.endswith("## api\nThe API.\n\n## db\nIt uses SQLite.")
    assert result.agents_started == len(replies)


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.js")))
async def test_every_example_survives_failing_children(name):
    args = {"change": "rename it", "question": "Why?"}
    providers = [DryRunProvider(seed=seed, fail_rate=0.2) for seed in range(3)]
    results = [await run_example(name, provider, args=args, budget=100_000) for provider in providers]
    assert any(result.stop_reason == "completed" and result.agents_started > 1 for result in results)
    assert any(result.failures for result in results)
    for result in results:
        # A script may give up with an `Error` of its own; a missing null check is a `TypeError`.
        assert result.error is None or result.error.startswith("Error: ")
        assert result.dropped == ()
        assert all("on purpose" in failure.reason for failure in result.failures)
