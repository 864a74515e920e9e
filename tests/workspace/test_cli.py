"""`--shell`, `[workspace]`, `diff`, `apply`, the report and `doctor`."""

import json
import re
import shutil
import subprocess
import threading

import pytest

from flowcage import KubernetesWorkspace
from flowcage.testing.model_server import Call, Hang, ModelServer
from flowcage.workspace import shells
from flowcage.workspace.project_trial import project_findings
from flowcage.workspace.source_files import source_files
from tests.support.cli import Cli, read_until
from tests.support.repositories import git

pytestmark = pytest.mark.slow

HEADER = "export const meta = {name: 'work', description: 'Work in a copy'}\n"
SHELL = ("--workspace", ".", "--shell")
PLAIN = ("--sandbox", "process", "--agent-command", "sh")


@pytest.fixture
def cli(tmp_path, project, bubblewrap):
    return Cli(tmp_path)


def run(cli, command, *flags):
    script = cli.write(cli.home / "work.js", f"{HEADER}return await agent({json.dumps(command)})")
    return cli("run", script, *PLAIN, *flags)


@pytest.mark.parametrize(("second_try", "exit_code"), [("echo broken >a.txt; echo done", 1), ("echo done", 0)])
def test_a_check_runs_again_if_the_rerun_child_before_it_changes_files(cli, second_try, exit_code):
    script = cli.write(cli.home / "work.js", f"{HEADER}await agent('exit 1'); return await sh('! grep broken a.txt')")
    first = cli("run", script, *PLAIN, *SHELL)
    second = cli("resume", first.run_id, "--agent-command", f"sh -c '{second_try}'", "--keep-replies")
    assert second.value["exitCode"] == exit_code
    assert ("a.txt has changed" in cli("show", first.run_id).stderr) == bool(exit_code)


def test_the_report_spells_out_a_files_name(cli):
    done = run(cli, r"echo x >café.txt; echo x >$(printf 'a\342\200\256b'); echo done", *SHELL)
    report = cli.home / "report.html"
    cli("report", done.run_id, "-o", report)
    assert ">café.txt<" in report.read_text()
    assert "\u202e" not in report.read_text()


def test_changes_reach_the_checkout_only_through_apply(cli, project):
    done = run(cli, r"printf 'caf\351 \033[2J <b>\r\n' >>a.txt; git branch side; echo done", *SHELL)
    assert (done.value, git(project, "status", "--porcelain")) == ("done", "")
    assert f"flowcage apply {done.run_id}" in done.stderr
    with cli.start("diff", done.run_id, encoding=None) as diff:
        patch = diff.stdout.read()
        subprocess.run(["git", "apply", "--check"], input=patch, cwd=project, check=True)
    assert b"+caf\xe9 \x1b[2J <b>\r\n" in patch
    listed = cli("diff", done.run_id, "--json").value
    assert listed == {"files": ["a.txt"], "branches": ["side"], "sensitive": [], "left_out": [], "ignored": []}
    assert all(f"flowcage apply {done.run_id}" in cli(name, done.run_id).stderr for name in ("show", "watch"))
    last_line = json.loads(cli("watch", done.run_id, "--json").stdout.splitlines()[-1])
    resumed, shown = (cli(name, done.run_id, "--json").value for name in ("resume", "show"))
    assert [record["changes"] for record in (last_line, resumed, shown)] == [listed] * 3
    assert cli("report", done.run_id, "-o", cli.home / "report.html").returncode == 0
    assert "[2J &lt;b&gt;" in (cli.home / "report.html").read_text()

    cli.write("a.txt", "the user's\n")
    conflict = cli("apply", done.run_id)
    assert (conflict.returncode, (project / "a.txt").read_text()) == (1, "the user's\n")
    assert re.search("nothing was applied.*a.txt.*--branch", conflict.stderr)
    assert cli("apply", done.run_id, "--branch", "result").stdout == "committed 1 file to the new branch result\n"
    git(project, "checkout", "a.txt")
    moved = shutil.move(project, project.with_name("moved"))
    assert "name it with --to" in cli("apply", done.run_id, cwd=moved).stderr
    assert cli("apply", done.run_id, "--to", ".", cwd=moved).returncode == 0
    assert git(moved, "diff", "result") == ""
    assert "already" in cli("apply", done.run_id, "--to", ".", cwd=moved).stdout


def test_apply_names_what_it_will_not_do_unasked(cli, project):
    run_id = run(cli, "echo x >>a.txt; echo '[limits]' >flowcage.toml; ln -s /etc out; echo ok", *SHELL).run_id
    for flags, needed in (((), "--partial"), (("--partial",), "--yes"), (("--partial", "--branch", "b"), "--yes")):
        refused = cli("apply", run_id, *flags)
        assert (refused.returncode, git(project, "status", "--porcelain")) == (1, "")
        assert all(text in refused.stderr for text in ("\n  flowcage.toml", "out: a link that leads out", needed))
    assert cli("apply", run_id, "--partial", "--yes").returncode == 0
    assert git(project, "status", "--porcelain").split() == ["M", "a.txt", "??", "flowcage.toml"]


def test_apply_asks_before_it_discards_uncommitted_work(cli, project):
    for name in ("a.txt", "draft.txt", "renamed.txt"):
        cli.write(name, f"the user's {name}\n")
    run_id = run(cli, "git stash -qu -- a.txt draft.txt; mv renamed.txt new.txt; echo ok", *SHELL).run_id
    refused = cli("apply", run_id)
    assert (refused.returncode, (project / "draft.txt").exists()) == (1, True)
    assert re.search(r"discarded.*\n  a.txt\n  draft.txt\n.*--yes", refused.stderr)
    assert cli("apply", run_id, "--yes").returncode == 0
    assert git(project, "status", "--porcelain") == "?? new.txt"


def test_apply_asks_before_a_branch_discards_uncommitted_work(cli, project):
    cli.write("draft.txt", "the user's\n")
    command = "git add -A; git commit -qm all; git rm -q draft.txt src/b.txt; git commit -qm less; echo ok"
    refused = cli("apply", run(cli, command, *SHELL).run_id, "--from", "main")
    assert (refused.returncode, (project / "draft.txt").exists()) == (1, True)
    assert re.search(r"discarded.*\n  draft.txt\n.*--yes", refused.stderr)


def test_work_on_a_branch_that_was_never_merged_can_be_taken(cli, project):
    done = run(cli, "git checkout -qb side; echo x >>a.txt; git commit -qam x; git checkout -q main; echo", *SHELL)
    run_id = done.run_id
    assert f"flowcage apply {run_id} --from side" in done.stderr
    assert "side" in cli("diff", run_id).stderr
    assert "it changed: side" in cli("diff", run_id, "--from", "other").stderr
    assert cli("apply", run_id, "--from", "side").returncode == 0
    assert (project / "a.txt").read_text() == "one\nx\n"


def test_only_a_trusted_file_sets_up_a_workspace(cli):
    cli.write("flowcage.toml", '[workspace]\nfolder = "src"\nsetup = "echo ready >/tmp/x"\nenv = {SET = "too"}')
    for flags in ((), SHELL):
        assert "may not give children a shell or set one up (workspace)" in run(cli, "true", *flags).stderr
    assert run(cli, "echo $(ls; cat /tmp/x) $SET", "--config", "flowcage.toml").value == "b.txt ready too"
    assert run(cli, "echo $(ls)", "--config", "flowcage.toml", "--workspace", ".").value == "a.txt flowcage.toml src"


def test_a_store_in_the_folder_stays_out_of_the_copy(cli):
    cli.write("new.txt", "")
    for _ in range(2):
        record = run(cli, "echo $(ls); touch made", *SHELL, "--store", "runs.db", "--json").value
        assert (record["value"], record["changes"]["files"]) == ("a.txt new.txt src", ["made"])


def test_flags_that_cannot_work_are_refused(cli):
    assert "add --workspace DIR" in run(cli, "true", "--shell").stderr
    assert "give only one" in run(cli, "true", *SHELL, "--shell-image", "x").stderr
    assert "applies to a model" in run(cli, "true", "--workspace", ".").stderr
    assert "used no private workspace" in cli("diff", run(cli, "echo").run_id).stderr


def shell_flags(kind, cli):
    workspace = kind()
    if isinstance(workspace, KubernetesWorkspace):
        table = f"runner_image = '{workspace.runner_image}'\nkubeconfig = '{workspace.kubeconfig}'"
        cli.write(cli.user_config, f"[workspace.kubernetes]\n{table}")
    image = getattr(workspace, "image", None)
    return ("--workspace", ".", *(("--shell-image", image) if image else ("--shell",)))


def test_doctor_tries_the_workspace(kind, cli):
    done = cli("doctor", "--sandbox", "process", *shell_flags(kind, cli))
    verdicts = [line.split()[0] for line in done.stdout.splitlines() if line[6:].startswith("workspace")]
    unknown = ["?", "ok"] if isinstance(kind(), KubernetesWorkspace) else []
    assert sorted(verdicts) == [*unknown, *["ok"] * 8], done.stdout


def test_doctor_notices_a_job_that_a_timeout_missed(cli, bubblewrap, monkeypatch):
    library = shells._library()
    monkeypatch.setattr(shells, "_library", lambda: f"{library}\nsignal_tagged() {{ return 1; }}")
    done = cli("doctor", "--sandbox", "process", *shell_flags(bubblewrap, cli))
    assert [line.split()[1:3] for line in done.stdout.splitlines() if line.startswith("FAIL")] == [
        ["workspace", "kill"]
    ]


def test_doctor_tells_tests_that_use_another_copy_of_the_code(cli):
    cli.write("setup.toml", "[workspace]\nsetup = 'cp src/lib.sh ~'")
    cli.write("src/lib.sh", "echo working")
    done = cli("doctor", "--sandbox", "process", *SHELL, "--config", "setup.toml", "--test", "sh ~/lib*")
    assert [line.split()[0] for line in done.stdout.splitlines() if line[6:11] == "test "] == ["ok", "ok", "FAIL"]
    assert re.search(r"passed with src/lib.sh spoilt.*\n +\| working\n +fix: .*another copy", done.stdout)
    assert done.returncode == 1
    assert "needs a workspace" in cli("doctor", "--test", "true").stdout


async def test_doctor_passes_true_tests_and_names_a_missing_program(bubblewrap, project):
    async def findings(command):
        found = project_findings(workspace, await workspace.capture(), command)
        return [(each.ok, each.fix) async for each in found if each.name.startswith("test ")]

    workspace = bubblewrap(project)
    (project / "src/lib.sh").write_text("echo working")
    assert await findings("sh src/lib*") == [(True, "")] * 3
    [(ok, fix)] = await findings("no-such-tool test")
    assert (ok, "cannot find no-such-tool" in fix) == (False, True)


def test_only_sources_are_spoilt():
    sources = [
        "src/click/core.py",
        "src/lib.rs",
        "lib/index.mjs",
        "pkg/latest.go",
        "cJSON.c",
        "include/a.h",
        "src/contest.ts",
    ]
    others = [
        "setup.py",
        "conftest.py",
        "tests/util.py",
        "a/test_b.py",
        "build.rs",
        "pkg/a_test.go",
        "test.c",
        "src/a.spec.ts",
        "jest.config.js",
        ".eslintrc.js",
        "vendor/x/y.go",
        "node_modules/x/i.js",
        ".venv/x.py",
        "unit-tests/a.c",
        "check.py",
        "run.sh",
        "Makefile",
    ]
    assert source_files([*sources, *others], "python ./check.py && make") == sources


def test_ignored_output_is_named_and_can_be_fetched(cli, project):
    done = run(cli, "mkdir built; echo 1 >built/a; echo 2 >built/b; echo done", *SHELL)
    assert done.value == "done"
    for said in (done.stderr, cli("show", done.run_id).stderr, cli("diff", done.run_id).stderr):
        assert "built/" in said
        assert "flowcage fetch" in said
    assert cli("apply", done.run_id).returncode == 0
    assert cli("fetch", done.run_id, "built/a", "--to", "some").stdout == "some/built/a\n"
    assert cli("fetch", done.run_id).returncode == 0
    assert (project / f"flowcage-{done.run_id}/built/b").read_text() == "2\n"
    assert cli("fetch", done.run_id, "built/c", "--to", "other").returncode == 2


def test_a_waiting_runs_disk_outlasts_prune_but_not_cancel_or_rm(cli):
    def disks():
        return {disk.name.split("-")[1] for disk in (cli.store.parent / "workspaces").iterdir()}

    script = cli.write(cli.home / "work.js", f"{HEADER}await sh('touch x'); await ask('Well?')")
    cancelled, removed = [cli("run", script, *PLAIN, *SHELL).run_id for _ in range(2)]
    assert "kept 2 disks for runs that have not ended" in cli("prune", "--sandbox", "process").stderr
    assert "only when it ends" in cli("fetch", removed).stderr
    cli("cancel", cancelled)
    assert "--force" in cli("rm", removed).stderr
    assert disks() == {removed}
    cli("rm", removed, "--force")
    assert disks() == set()


def test_sh_runs_on_a_branch_and_refuses_what_is_no_name(cli):
    body = """await sh('git checkout -qb 7; echo side >a.txt; git commit -qam x; git checkout -q main')
    const read = (branch) => sh('cat a.txt; echo x >a.txt', {branch}).then((done) => done.stdout, (error) => error.code)
    return [await read('7'), await read('7'), ...await Promise.all(['', '7\\n', '-f', 'a..b', null].map(read))]"""
    done = cli("run", cli.write(cli.home / "work.js", HEADER + body), *PLAIN, *SHELL)
    assert done.value == ["side\n", "side\n", *["INVALID_ARGUMENT"] * 5]


KILLED = """
await agent('echo first >>a.txt; mkdir built; echo lost >built/x')
const branch = await agent('echo second >second.txt; git branch --show-current', {isolation: 'worktree'})
await sh('echo third >>a.txt; git add a.txt')
log('parked')
await agent('last')
return (await sh(`cat a.txt; git show ${branch}:second.txt; git status --porcelain; ls`)).stdout
"""


def test_a_killed_run_resumes_with_its_files_though_the_checkout_has_moved_on(kind, cli, project):
    is_resumed = threading.Event()

    def model(request):
        if request.prompt == "last":
            return "Done." if is_resumed.is_set() else Hang()
        if request.tool_results:
            return request.tool_results[0].partition("\n")[0]
        return Call("shell", {"command": request.prompt})

    script = cli.write(cli.home / "work.js", HEADER + KILLED)
    with ModelServer(model) as server:
        flags = ("--sandbox", "process", "--model", "m", "--base-url", server.url, *shell_flags(kind, cli))
        with cli.start("run", script, *flags) as host:
            run_id = re.search(r"run (\w+):", read_until(host.stderr, "parked"))[1]
            host.kill()
        assert cli("diff", run_id, "--json").value["files"] == ["a.txt"]
        cli.write("a.txt", "moved on\n")
        cli.write("later.txt", "")
        git(project, "add", ".")
        git(project, "commit", "-qm", "Move on")
        is_resumed.set()
        assert cli("resume", run_id).value == "one\nfirst\nthird\nsecond\nM  a.txt\na.txt\nbuilt\nsrc\n"
    assert sum(request.prompt != "last" for request in server.requests) == 4


def test_a_resume_cannot_be_given_another_folder(cli):
    run_id = run(cli, "cat a.txt", *SHELL).run_id
    refused = cli("resume", run_id, "--workspace", "src")
    assert (refused.returncode, "cannot move it" in refused.stderr) == (2, True)
    assert cli("resume", run_id, "--workspace", ".").value == "one"
