"""The patch as hostile input, and putting it in the user's checkout."""

import os
import subprocess
from random import Random

import pytest

from flowcage import WorkflowError
from flowcage.workspace.apply import apply_to_branch, apply_to_folder
from flowcage.workspace.blobs import Snapshot, final_state
from flowcage.workspace.changes import compare, read_changes
from flowcage.workspace.fetch import fetch_files
from flowcage.workspace.path_checks import is_sensitive, links_leading_out
from tests.support.repositories import git
from tests.support.workspaces import Stored, output

pytestmark = pytest.mark.slow

EDITS = r"""echo more >>a.txt; rm -r src; printf '\0\377 \r\n' >src; mkdir 'new dir'; ln -s ../a.txt 'new dir/link'
echo x >$'new dir/odd\n\xff'; printf '#!/bin/sh\n' >run; chmod +x run"""


def contents(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.parts)
    return {path: path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes() for path in paths}


async def apply(stored, folder, branch=None):
    async with compare(stored.base, stored.snapshots, None) as comparison:
        if branch:
            return await apply_to_branch(comparison, folder, branch, "The run")
        return await apply_to_folder(comparison, folder)


async def test_every_kind_of_change_arrives_once_beside_the_users_own(bubblewrap, project):
    (project / "a.txt").write_text("one\nuncommitted\n")
    stored = Stored(bubblewrap(project))
    changes = await stored.after(EDITS)
    assert type(changes).model_validate_json(changes.model_dump_json()) == changes
    subprocess.run(["git", "apply", "--check"], input=changes.patch, cwd=project, check=True)
    (project / ".gitignore").write_text("changed meanwhile\n")
    assert await apply(stored, project)
    assert not await apply(stored, project)
    assert (project / "new dir/link").read_text() == "one\nuncommitted\nmore\n"
    assert (project / "src").read_bytes() == b"\0\xff \r\n"
    assert (project / os.fsdecode(b"new dir/odd\n\xff")).exists()
    assert os.access(project / "run", os.X_OK)
    assert (project / ".gitignore").read_text() == "changed meanwhile\n"
    assert git(project, "diff", "--cached") == ""


@pytest.mark.parametrize(
    ("path", "fix"), [("a.txt", "--branch"), ("src/b.txt", "--branch"), ("run", "aside: run"), ("src/added.txt", "")]
)
async def test_a_conflict_applies_nothing(bubblewrap, project, path, fix):
    stored = Stored(bubblewrap(project))
    await stored.after(EDITS)
    (project / path).write_text("the user's\n")
    before = contents(project)
    with pytest.raises(WorkflowError, match=f"(?s)nothing was applied.*{fix}"):
        await apply(stored, project)
    assert contents(project) == before


async def test_a_branch_takes_the_changes_whatever_became_of_the_checkout(bubblewrap, project):
    (project / "src/b.txt").write_text("uncommitted\n")
    (project / "src/new.txt").write_text("untracked, and part of what the run tested\n")
    stored = Stored(bubblewrap(project / "src"))
    await stored.after("echo more >>b.txt")
    (project / "src/b.txt").write_text("moved on\n")
    status = git(project, "status", "--porcelain", "--branch")
    await apply(stored, project / "src", "result")
    assert git(project, "status", "--porcelain", "--branch") == status
    assert git(project, "show", "result:src/b.txt") == "uncommitted\nmore"
    assert git(project, "diff", "--name-only", "main", "result") == "src/b.txt\nsrc/new.txt"
    assert git(project, "diff", "--name-only", "result~", "result") == "src/b.txt"
    assert git(project, "log", "--format=%s", "main..result") == "The run\nUncommitted changes that the run began with"
    for name, message in (("result", "exists"), ("-x", "not a name"), ("a..b", "not a name")):
        with pytest.raises(WorkflowError, match=message):
            await apply(stored, project / "src", name)
    (project / "src/b.txt").write_text("uncommitted\n")
    assert await apply(stored, project / "src")
    assert (project / "src/b.txt").read_text() == "uncommitted\nmore\n"


async def test_a_folder_that_its_repository_ignores_is_a_plain_folder(bubblewrap, project):
    (project / "built").mkdir()
    (project / "built/a.txt").write_text("mine\n")
    stored = Stored(bubblewrap(project / "built"))
    await stored.after("echo more >>a.txt")
    assert await apply(stored, project / "built")
    assert (project / "built/a.txt").read_text() == "mine\nmore\n"
    with pytest.raises(WorkflowError, match="needs a repository"):
        await apply(stored, project / "built", "result")
    (project / "built/a.txt").write_text("changed meanwhile\n")
    with pytest.raises(WorkflowError, match=r"conflict.*by hand$"):
        await apply(stored, project / "built")


async def test_links_that_lead_out_stay_out_of_the_patch(bubblewrap, project):
    links = "ln -s /etc absolute; ln -s ../.. src/up; ln -s .git/config git; ln -s . here; ln -s here/.. via; ln -s o o"
    changes = await Stored(bubblewrap(project)).after(links)
    assert changes.files == ("here",)
    assert [line.partition(":")[0] for line in changes.left_out] == ["absolute", "git", "o", "src/up", "via"]


def test_a_new_link_cannot_turn_an_old_one_outward():
    old = {"old": "d/../file", "users": "/opt/tool"}
    assert links_leading_out(old, old | {"d": "."}) == {"d"}
    assert links_leading_out(old, old | {"through": "users/x", "fine": "file"}) == {"through"}


async def test_a_link_that_leads_out_only_in_the_real_folder_undoes_everything(bubblewrap, project, tmp_path):
    (project / "built").mkdir()
    (project / "built/out").symlink_to(tmp_path)
    stored = Stored(bubblewrap(project))
    await stored.after(f"{EDITS}; ln -s built/out/canary sly")
    before = contents(project)
    with pytest.raises(WorkflowError, match=r"would lead out .*: sly"):
        await apply(stored, project)
    assert contents(project) == before


async def test_a_file_that_a_trusted_link_points_to_is_named(bubblewrap, project):
    (project / "CLAUDE.md").symlink_to("a.txt")
    assert (await Stored(bubblewrap(project)).after("echo x >>a.txt; echo x >>src/b.txt")).sensitive == ("a.txt",)


def test_files_that_tools_trust():
    trusted = (
        "flowcage.toml .claude/settings.json a/.gitattributes .github/workflows/x.yml .gitlab-ci.yml AGENTS.md .Envrc"
    )
    assert all(map(is_sensitive, trusted.split()))
    run_unseen = "tools/pre-commit hooks/pre-push.sh .hg/hgrc .deepseek/workflows/a.js .venv/bin/ls __pycache__/a.pyc"
    assert all(map(is_sensitive, run_unseen.split()))
    assert not any(map(is_sensitive, ["src/main.py", "docs/pre-commit.md", "README.md", "docs/claude.txt"]))


async def forged_run(workspace, make_tree, key):
    """The base and snapshots of a run whose workspace answered with a tree of its own making."""
    base = await workspace.capture()

    def store(kind, content):
        command = ["git", "hash-object", "-w", "--literally", "--stdin", "-t", kind]
        return subprocess.check_output(command, input=content, cwd=workspace.folder).decode().strip()

    def tree(*entries):
        return store("tree", b"".join(f"{mode} {name}\0".encode() + bytes.fromhex(oid) for mode, name, oid in entries))

    root = make_tree(store, tree)
    every = git(workspace.folder, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)") + "\n"
    pack = subprocess.check_output(
        ["git", "pack-objects", "-q", "--stdout"], input=every.encode(), cwd=workspace.folder
    )
    return base, [Snapshot(entries={key: root}, max_changes_mb=1).encode(pack)]


async def forged(workspace, make_tree):
    return await read_changes(*await forged_run(workspace, make_tree, "files:."))


async def test_fetching_writes_only_new_regular_files_inside_the_folder(bubblewrap, project, tmp_path):
    def make_tree(store, tree):
        file = ("100755", "x", store("blob", b"x"))
        link, bomb = ("120000", "link", store("blob", b"/etc")), ("100644", "bomb", store("blob", bytes(5 << 20)))
        return tree(*(("40000", name, tree(file)) for name in ("..", ".git", "built", "out")), bomb, link)

    run, here, elsewhere = await forged_run(bubblewrap(project), make_tree, "ignored:."), tmp_path / "a", tmp_path / "b"
    for folder in (here, elsewhere):
        folder.mkdir()
    (here / "out").symlink_to(elsewhere)
    for paths, message in (
        ([], r"others than: \.\./x, \.git/x, link"),
        (["bomb"], "more than 4 MiB"),
        (["buil"], "kept no ignored file at 'buil'"),
        (["built", "out"], "out/x .* a link is in its way"),
    ):
        with pytest.raises(WorkflowError, match=message):
            await fetch_files(*run, paths, here)
    assert [*here.iterdir(), *elsewhere.iterdir()] == [here / "out"]
    assert await fetch_files(*run, ["./built/"], here) == ["built/x"]
    assert os.access(here / "built/x", os.X_OK)
    with pytest.raises(WorkflowError, match="already has built/x"):
        await fetch_files(*run, ["built/x"], here)


async def test_a_forged_tree_gives_only_its_harmless_part(bubblewrap, project):
    def make_tree(store, tree):
        file = ("100644", "x", store("blob", b"x"))
        folders = [("40000", name, tree(file)) for name in ("..", ".GIT", "link")]
        link, bomb = ("120000", "link", store("blob", b"src")), ("100644", "bomb", store("blob", bytes(20 << 20)))
        return tree(*folders, bomb, link, ("160000", "module", "1" * 40), file)

    changes = await forged(bubblewrap(project), make_tree)
    assert [line.partition(":")[0] for line in changes.left_out] == ["../x", ".GIT/x", "bomb", "link/x", "module"]
    assert changes.files == (".gitignore", "a.txt", "link", "src/b.txt", "x")
    assert len(changes.patch) < 2000


async def test_a_forged_tree_of_a_million_paths_is_refused(bubblewrap, project):
    def make_tree(store, tree):
        oid = tree(("100644", "x", store("blob", b"x")))
        for _ in range(6):
            oid = tree(*(("40000", str(name) * 50, oid) for name in range(10)))
        return oid

    with pytest.raises(WorkflowError, match="gave more than 16 MiB"):
        await forged(bubblewrap(project), make_tree)


async def test_a_forged_entry_cannot_hide_where_a_link_leads(bubblewrap, project):
    """git's words for the missing object would be read in place of the next link's target."""

    def make_tree(store, tree):
        file = ("100644", "x", store("blob", b"x"))
        out = ("120000", "out", store("blob", b"/etc"))
        return tree(("120000", ".gitmodules", "1" * 40), out, ("100644", "tree", tree(file)), file)

    changes = await forged(bubblewrap(project), make_tree)
    assert [line.partition(":")[0] for line in changes.left_out] == [".gitmodules", "out", "tree"]
    assert b"/etc" not in changes.patch


async def test_paths_and_links_that_would_take_hours_to_check_are_left_out(bubblewrap, project):
    def make_tree(store, tree):
        chain = [("120000", f"l{at}", store("blob", f"l{at + 1}{'/a' * 500}".encode())) for at in range(39)]
        return tree(("100644", "d/" * 1_000_000 + "x", store("blob", b"x")), *chain)

    changes = await forged(bubblewrap(project), make_tree)
    assert (len(changes.left_out), changes.files) == (40, (".gitignore", "a.txt", "src/b.txt"))


BODY = "(request):\n    check(request)\n    log(user)\n    allowed = False\n    audit(user)\n    return allowed\n\n\n"
VIEW, DELETE = f"def view_profile{BODY}", f"def delete_account{BODY}"
OPENED = VIEW.replace("False", "True")


@pytest.mark.parametrize(
    ("users", "merged"),
    [
        (VIEW + DELETE, OPENED + DELETE),
        (VIEW.replace("log(user)", "log(1)") + DELETE, OPENED.replace("log(user)", "log(1)") + DELETE),
        (VIEW.replace("    audit(user)\n", "") + DELETE, OPENED.replace("    audit(user)\n", "") + DELETE),
        (
            VIEW.replace("    allo", "    # why\n    allo") + DELETE,
            OPENED.replace("    allo", "    # why\n    allo") + DELETE,
        ),
        (f"def new{BODY}{VIEW}{DELETE}", f"def new{BODY}{OPENED}{DELETE}"),
        (f"{VIEW}def new{BODY}{DELETE}", f"{OPENED}def new{BODY}{DELETE}"),
        (VIEW + DELETE.replace("False", "True"), OPENED + DELETE.replace("False", "True")),
        (VIEW.replace("False", "None") + DELETE, None),
        (DELETE, None),
        (DELETE + VIEW, None),
    ],
    ids=["same", "above", "below", "comment", "before", "after", "twin", "same-line", "removed", "swapped"],
)
async def test_a_change_lands_in_its_own_function_once_or_not_at_all(bubblewrap, project, users, merged):
    views = project / "views.py"
    views.write_text(VIEW + DELETE)
    stored = Stored(bubblewrap(project))
    await stored.after("sed -i '4s/False/True/' views.py")
    views.write_text(users)
    if merged is None:
        with pytest.raises(WorkflowError, match=r"conflict.*views\.py"):
            await apply(stored, project)
    else:
        assert (await apply(stored, project), await apply(stored, project)) == (True, False)
    assert views.read_text() == (merged or users)


def guarded(name, guards="@route\n@login_required\n"):
    return f"{guards}def {name}{BODY}"


@pytest.mark.parametrize(
    ("base", "runs", "users"),
    [
        ("def a\nlog\nreturn 1\n", "def a\nlog\nreturn 2\n", "def a\nx\nlog\nreturn 1\ndef b\nlog\nreturn 1\n"),
        (
            guarded("view") + guarded("edit"),
            guarded("view", "@route\n") + guarded("edit"),
            guarded("delete") + guarded("edit") + guarded("view"),
        ),
        (guarded("view") + guarded("edit"), guarded("view", "@login_required\n") + guarded("edit"), guarded("edit")),
        ("a\nb\nc\nd\n", "a\nB\nd\n", "a\nB\nc\nd\n"),
        ("v1\n\nunreleased\n\nfix\n", "v1\n\nMay\n\nfix\n", "v2\n\nunreleased\n\nmore\nv1\n\nJune\n\nfix\n"),
    ],
    ids=["copied", "moved", "removed", "half-made", "new-heading"],
)
async def test_a_change_whose_place_is_in_doubt_is_a_conflict(bubblewrap, project, base, runs, users):
    views = project / "views.py"
    views.write_text(base)
    stored = Stored(bubblewrap(project))
    await stored.after(f"printf '{runs}' >views.py")
    views.write_text(users)
    with pytest.raises(WorkflowError, match=r"conflict.*views\.py"):
        await apply(stored, project)
    assert views.read_text() == users


@pytest.mark.parametrize(("added", "later"), [("step\n", ""), ("new\n", "later\n")])
async def test_an_added_line_arrives_once(bubblewrap, project, added, later):
    steps = project / "steps"
    steps.write_text("start\nstep\nstep\nend\n")
    stored = Stored(bubblewrap(project))
    await stored.after(f"printf 'start\nstep\nstep\n{added}end\n' >steps")
    steps.write_text("START\nstep\nstep\nend\n")
    assert (await apply(stored, project), steps.read_text()) == (True, f"START\nstep\nstep\n{added}end\n")
    edited = f"START\nstep\nstep\n{added}{later}end\n"
    steps.write_text(edited)
    assert (await apply(stored, project), steps.read_text()) == (False, edited)


async def test_edits_to_different_lines_always_merge_and_merge_once(bubblewrap, project):
    random, lines = Random(0), [f"line {number}\n" for number in range(12)]

    def edited(edits):
        return "".join(edits.get(number, line) for number, line in enumerate(lines))

    def edit(who, numbers):
        return {at: random.choice(["", f"{who} {at}\n", f"{lines[at]}{who} {at}\n"]) for at in numbers}

    cases = {}
    for name in map(str, range(25)):
        numbers = random.sample(range(0, 12, 3), 4)
        cases[name] = edit("user", numbers[:2]), edit("run", numbers[2:])
        (project / name).write_text(edited({}))
    stored = Stored(bubblewrap(project))
    await stored.after("; ".join(f"printf '{edited(run)}' >{name}" for name, (_, run) in cases.items()))
    for name, (user, _) in cases.items():
        (project / name).write_text(edited(user))
    assert (await apply(stored, project), await apply(stored, project)) == (True, False)
    assert [(project / name).read_text() for name in cases] == [edited(user | run) for user, run in cases.values()]


async def test_a_merge_keeps_the_checkouts_line_endings_and_both_sides_modes(bubblewrap, project):
    (project / ".gitattributes").write_text("*.bat eol=crlf\n")
    script = project / "src/run.bat"
    script.write_bytes(b"a\r\nb\r\nc\r\n")
    stored = Stored(bubblewrap(project))
    await stored.after("sed -i s/c/C/ src/run.bat; chmod +x src/run.bat; echo more >>a.txt")
    script.write_bytes(b"A\r\nb\r\nc\r\n")
    (project / "a.txt").chmod(0o755)
    assert (await apply(stored, project), await apply(stored, project)) == (True, False)
    assert (script.read_bytes(), (project / "a.txt").read_text()) == (b"A\r\nb\r\nC\r\n", "one\nmore\n")
    assert [os.access(path, os.X_OK) for path in (script, project / "a.txt")] == [True, True]


async def test_an_edit_that_git_was_told_to_overlook_is_not_overwritten(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    await stored.after("echo run >a.txt")
    git(project, "update-index", "--assume-unchanged", "a.txt")
    (project / "a.txt").write_text("user\n")
    with pytest.raises(WorkflowError, match="conflict"):
        await apply(stored, project)


TEN = "".join(f"{number}\n" for number in range(10))
EDIT = "sed -i s/9/run/ ten.txt"


@pytest.mark.parametrize(
    "work",
    [
        f"git add -A; git commit -qm before; git checkout -qb side; {EDIT}; git commit -qam run",
        f"git checkout -qb side; {EDIT}; git add -A; git commit -qm run",
        f"git stash -qu; git checkout -qb side; {EDIT}; git commit -qam run",
        f"git stash -qu; git checkout -qb side feature; {EDIT}; git commit -qam run",
        f"git stash -qu; git checkout -q feature; {EDIT}; git commit -qam run",
    ],
    ids=["committed-first", "committed-with", "put-aside", "from-a-branch", "on-a-branch"],
)
async def test_a_branch_gives_only_the_runs_own_work(bubblewrap, project, work):
    (project / "ten.txt").write_text(TEN)
    for command in ("add -A", "commit -m ten", "checkout -b feature", "rm a.txt", "commit -m unready", "checkout main"):
        git(project, *command.split())
    (project / "ten.txt").write_text(TEN.replace("1", "user"))
    (project / "draft.txt").write_text("draft\n")
    (project / "src/b.txt").unlink()
    stored = Stored(bubblewrap(project))
    [branch] = set((await stored.after(work)).branches) - {"main"}
    # The user has since thought better of it.
    (project / "draft.txt").unlink()
    async with compare(stored.base, stored.snapshots, branch) as comparison:
        assert comparison.changes.files == ("ten.txt",)
        assert b"+user" not in comparison.changes.patch
        await apply_to_folder(comparison, project)
        await apply_to_branch(comparison, project, "result", "The run")
        tip = final_state(comparison.base, stored.snapshots)[f"refs/heads/{branch}"]
        tested = await comparison.git.text("rev-parse", f"{tip}^{{tree}}")
    assert (project / "ten.txt").read_text() == TEN.replace("1", "user").replace("9", "run")
    assert [(project / name).exists() for name in ("a.txt", "draft.txt")] == [True, False]
    assert git(project, "rev-parse", "result^{tree}") == tested


async def test_a_branch_that_put_the_users_edit_aside_does_not_undo_it(bubblewrap, project):
    ten = project / "ten.txt"
    ten.write_text(TEN)
    git(project, "add", "-A")
    git(project, "commit", "-m", "ten")
    ten.write_text(TEN.replace("8", "user"))
    stored = Stored(bubblewrap(project))
    await stored.after(f"git stash -q; git checkout -qb side; {EDIT}; git commit -qam run")
    async with compare(stored.base, stored.snapshots, "side") as comparison:
        await apply_to_folder(comparison, project)
    assert ten.read_text() == TEN.replace("8", "user").replace("9", "run")


@pytest.mark.parametrize("then", ["", "git add -A; git commit -qm Mine"])
async def test_a_worktrees_branch_has_neither_the_users_edits_nor_what_setup_wrote(bubblewrap, project, then):
    for name in ("ten.txt", "lock", "clash"):
        (project / name).write_text(TEN)
    git(project, "add", "-A")
    git(project, "commit", "-m", "ten")
    (project / "ten.txt").write_text(TEN.replace("1", "user"))
    (project / "draft.txt").write_text("draft\n")
    setup = "sed -i s/3/setup/ lock clash a.txt; echo setup | tee made >>a.txt; echo setup >extended; rm src/b.txt"
    stored = Stored(bubblewrap(project, setup=setup))
    work = "sed -i s/9/run/ ten.txt lock; sed -i s/setup/run/ clash; echo run >>extended"
    async with stored.attempt() as copy:
        async with copy.worktree("child") as view:
            await output(view, f"{work}; {then}")
        await output(copy, work)
        await stored.save()
    in_checkout = await read_changes(stored.base, stored.snapshots)
    assert in_checkout.files == ("clash", "extended", "lock", "ten.txt")
    assert (await read_changes(stored.base, stored.snapshots, branch=view.branch)).patch == in_checkout.patch
    await apply(stored, project)
    assert [(project / name).read_text() for name in in_checkout.files] == [
        TEN.replace("3", "run"),
        "setup\nrun\n",
        TEN.replace("9", "run"),
        TEN.replace("1", "user").replace("9", "run"),
    ]


@pytest.mark.parametrize("more", ["", "echo more >>new.txt"], ids=["all-committed", "some-left"])
async def test_a_merged_worktree_that_committed_the_users_work_does_not_undo_it(bubblewrap, project, more):
    mine = {"a.txt": "uncommitted\n", "draft.txt": "draft\n"}
    for name, text in mine.items():
        (project / name).write_text(text)
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        async with copy.worktree("child") as view:
            await output(view, f"echo run >new.txt; git add -A; git commit -qm Mine; {more}")
        assert "Mine" in await output(copy, f"git merge -q {view.branch}; git log --format=%s")
        await stored.save()
    for branch in (None, view.branch, "main"):
        assert (await read_changes(stored.base, stored.snapshots, branch=branch)).files == ("new.txt",)


async def test_an_untracked_secret_in_an_older_runs_files_reaches_no_branch(bubblewrap, project):
    (project / "prod.env").write_text("PASSWORD=dummy\n")
    (project / "token.json").write_text("{}\n")
    (project / "ca.pem").write_text("-----BEGIN CERTIFICATE-----\n")
    git(project, "add", "prod.env", "token.json")
    stored = Stored(bubblewrap(project))
    await stored.after("echo more >>a.txt")
    git(project, "reset", "prod.env")
    assert await apply(stored, project, "result") == (["ca.pem", "token.json"], ["prod.env"])
    assert git(project, "diff", "--name-only", "main", "result").split() == ["a.txt", "ca.pem", "token.json"]
