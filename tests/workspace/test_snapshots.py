"""What goes into a copy, and what its snapshots bring back."""

import asyncio
import os
import shutil

import pytest

from flowcage import WorkflowError
from flowcage.workspace.blobs import since_whole
from flowcage.workspace.changes import read_changes
from tests.support.repositories import git, make_repository
from tests.support.workspaces import Stored, output

pytestmark = pytest.mark.slow

EVERYTHING = (
    "git status --porcelain --branch; git for-each-ref; git worktree list; git diff; git ls-files -s; cat *.txt"
)


async def test_the_copy_is_what_the_user_sees(kind, project):
    git(project, "tag", "-a", "v1", "-m", "First")
    git(project, "checkout", "-qb", "feature")
    (project / "c.txt").write_text("committed\n")
    git(project, "add", ".")
    git(project, "commit", "-qm", "Add c")
    (project / "a.txt").write_text("staged\n")
    git(project, "add", ".")
    (project / "a.txt").write_text("edited\n")
    (project / "src/b.txt").unlink()
    (project / "new.txt").write_text("untracked\n")
    (project / ".env").write_text("secret")
    before = sorted(project.rglob("*")), (project / ".git/index").read_bytes()
    workspace = kind(project)
    assert (await workspace.capture())[:] == (await workspace.capture())[:]
    assert before == (sorted(project.rglob("*")), (project / ".git/index").read_bytes())
    stored = Stored(workspace)
    async with stored.attempt() as copy:
        for question in (
            "status --porcelain --branch",
            "log --oneline --decorate",
            "diff main...HEAD",
            "diff --cached",
        ):
            assert await output(copy, f"git {question}") == git(project, *question.split())
        assert await output(copy, "ls -A") == ".git\n.gitignore\na.txt\nc.txt\nnew.txt"
        await output(copy, "touch a.txt; git status; git gc -q --prune=now; mkdir built; echo x >built/x")
        assert await stored.save() is None
    assert stored.warnings == []


async def test_a_resume_rebuilds_files_and_branches_though_the_checkout_is_gone(kind, project):
    stored = Stored(kind(project, setup="mkdir -p built; echo ready >>built/log; echo setup >>a.txt"))
    async with stored.attempt() as copy:
        await output(copy, "git checkout -qb work; git rm -q src/b.txt; git commit -qm Remove; echo x >built/lost")
        await stored.save()
        async with copy.worktree("first") as view:
            await view.write("d.txt", b"in a worktree\n")
        await stored.save()
        await output(copy, "git branch -qD main; echo s >s.txt; git add s.txt; echo t >>s.txt; ln -s a.txt link.txt")
        await stored.save()
        expected = await output(copy, EVERYTHING)
    shutil.rmtree(project)
    async with stored.attempt() as copy:
        assert await output(copy, EVERYTHING) == expected
        assert await output(copy, f"cat built/*; git show {view.branch}:d.txt") == "ready\nin a worktree"
        assert await stored.save() is None
    changes = await read_changes(stored.base, stored.snapshots)
    assert changes.files == ("link.txt", "s.txt", "src/b.txt")
    assert changes.branches == (view.branch, "work")
    assert (await read_changes(stored.base, stored.snapshots, branch="work")).files == ("src/b.txt",)


async def test_worktrees_keep_parallel_children_apart(kind, project):
    stored = Stored(kind(project))

    async def child(key, command):
        async with copy.worktree(key) as view:
            assert await output(view, "git branch --show-current; pwd") == f"{view.branch}\n{view.folder}"
            await output(view, command)
        await stored.save()
        return view.branch

    async with stored.attempt() as copy:
        left, detached, idle = await asyncio.gather(
            child("../left; x", "echo left >a.txt"),
            child("detached", "echo x >x.txt; git add .; git commit -qm x; git checkout -q HEAD~; echo y >y.txt"),
            child("idle", "cat a.txt"),
        )
        assert await output(copy, "git status --porcelain") == ""
        assert idle not in await output(copy, "git branch")
        assert await output(copy, f"git merge -q {left} {detached} >&2; cat a.txt y.txt") == "left\ny"
        assert await output(copy, f"git log --format=%s {detached} | grep -cx x") == "1"
    assert not stored.warnings


async def test_a_child_that_was_cut_off_finds_its_worktree_as_last_stored(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        first = await copy.enter_worktree("key")
        await first.write("half.txt", b"half\n")
        await stored.save()
    async with stored.attempt() as copy, copy.worktree("key") as second:
        assert (second.branch, await output(second, "git status --porcelain")) == (first.branch, "?? half.txt")


async def test_snapshots_grow_with_the_changes(bubblewrap, tmp_path):
    files = {f"{number}.txt": os.urandom(200).hex() for number in range(300)}
    folder = make_repository(tmp_path / "big", files | {"log.txt": os.urandom(200_000).hex()})
    stored = Stored(bubblewrap(folder))
    await stored.after("echo more >>log.txt", "echo more >>log.txt", "git commit -qam More")
    assert [len(blob) < 1500 for blob in stored.snapshots] == [True] * 3


async def test_a_reader_needs_only_the_last_few_of_many_snapshots(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    edits = [f"echo {number} >>a.txt; echo >{number}.txt; git add .; git commit -qm {number}" for number in range(11)]
    await stored.after("git branch gone", "git branch -qD gone", *edits)
    stored.snapshots[:] = since_whole(stored.snapshots)
    assert len(stored.snapshots) < 8
    async with stored.attempt() as copy:
        assert await output(copy, "git branch; git fsck --no-dangling; git log --oneline | wc -l") == "* main\n12"
    assert len((await copy.changes()).files) == 12


async def test_what_a_child_writes_with_its_tools_is_kept_under_any_name(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        await copy.write("built/[a] module.py", b"first\n")
        await copy.write("later.log", b"x")
        await copy.write("/tmp/elsewhere", b"x")
        await stored.save()
        async with copy.worktree("key") as view:
            await view.write(f"{view.folder}/src/../built/other.py", b"x")
        await output(copy, f"echo x >built/output; git merge -q {view.branch}")
        await stored.save()
    changes = await stored.after("echo '*.log' >>.gitignore; echo second >>built/*module.py", "echo >>.gitignore")
    assert changes.files == (".gitignore", "built/[a] module.py", "built/other.py", "later.log")
    assert b"+first\n+second\n" in changes.patch


async def test_setup_runs_on_the_base_and_is_no_part_of_the_work(bubblewrap, project):
    setup = "grep -x one a.txt && echo made >made.txt && echo setup >>src/b.txt && head -c 2M /dev/zero >'a [big] one'"
    stored = Stored(bubblewrap(project, setup=setup, max_changes_mb=1))
    await stored.after("echo changed >a.txt")
    async with stored.attempt() as copy:
        async with copy.worktree("key") as view:
            await output(view, "cat made.txt >new.txt; git add -A; git commit -qm All")
        async with copy.view_of("main") as main:
            assert await output(main, "cat a.txt made.txt; ls new.txt 2>&-; :") == "one\nmade"
        await output(copy, f"git merge -q {view.branch}")
        await stored.save()
    changes = await copy.changes()
    assert (changes.files, changes.left_out, stored.warnings) == (("a.txt", "new.txt"), (), [])


async def test_the_next_snapshot_makes_up_for_one_that_was_not_stored(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        await output(copy, "echo x >x.txt; git branch kept")
        with pytest.raises(OSError, match="the store"):
            async with copy.snapshot():
                raise OSError("the store")
        await stored.save()
    changes = await read_changes(stored.base, stored.snapshots)
    assert (changes.files, changes.branches) == (("x.txt",), ("kept",))


async def test_what_is_kept_follows_what_git_ignores(bubblewrap, project):
    (project / "notes.log").write_text("the user's, untracked\n")
    changes = await Stored(bubblewrap(project)).after(
        "echo x >run.log; mkdir built; echo x >built/forced; echo x >built/other",
        "echo '*.log' >>.gitignore",
        "git add -f built/forced",
    )
    assert changes.files == (".gitignore", "built/forced")


@pytest.mark.parametrize("then", ["", "git add -A"])
async def test_dependencies_and_what_setup_built_stay_ignored_under_new_rules(bubblewrap, project, then):
    (project / ".gitignore").write_text("node_modules/\nbuilt/\n*.log\nlater\n")
    (project / "node_modules/a").mkdir(parents=True)
    (project / "node_modules/a/a.js").write_text("")
    stored = Stored(bubblewrap(project, setup="mkdir built logs; touch built/app 'logs/[a] b.log'"))
    changes = await stored.after(f"ls node_modules/a/a.js && echo other >.gitignore; touch later logs/README; {then}")
    assert changes.files == (".gitignore", "later", "logs/README")


async def test_over_the_limit_the_largest_files_are_left_out_even_if_they_came_first(bubblewrap, project):
    stored = Stored(bubblewrap(project, max_changes_mb=1))
    changes = await stored.after(
        "head -c 900K /dev/urandom >src/large; git init -q inner",
        "head -c 200K /dev/urandom >src/medium; echo x >>a.txt; echo x >src/new",
        "rm src/b.txt; mkfifo src/b.txt; echo x >src/last",
    )
    assert changes.files == ("a.txt", "src/b.txt", "src/last", "src/medium", "src/new")
    assert changes.left_out == ("inner/: it is a repository of its own", "src/large: over max_changes_mb (1)")
    with pytest.raises(WorkflowError, match=r"too large to keep.*max_changes_mb"):
        await stored.after("head -c 3M /dev/urandom >big; git add big")
    assert (await read_changes(stored.base, stored.snapshots)).files == changes.files


async def test_files_are_kept_when_a_command_destroys_the_repository(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    assert (await stored.after("rm -rf .git; echo x >>a.txt")).files == ("a.txt",)
    assert "repository is broken" in stored.warnings[0]


async def test_a_folder_that_is_no_repository_works_too(kind, tmp_path):
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/a.txt").write_text("one\n")
    stored = Stored(kind(tmp_path / "plain"))
    async with stored.attempt() as copy:
        async with copy.worktree("key") as view:
            await output(view, "echo two >>a.txt")
        await output(copy, f"git merge -q {view.branch}")
        await stored.save()
    assert (await copy.changes()).files == ("a.txt",)
    assert os.listdir(tmp_path / "plain") == ["a.txt"]  # noqa: PTH208


async def test_a_part_of_a_repository_shows_nothing_of_the_rest(bubblewrap, project):
    (project / "src/.env").write_text("secret")
    stored = Stored(bubblewrap(project / "src"))
    async with stored.attempt() as copy:
        assert await output(copy, "ls -A; git cat-file --batch-all-objects --batch-check | wc -l") == ".git\nb.txt\n3"
    assert "only part of a repository" in stored.warnings[0]


async def test_history_is_cut_at_its_limit_and_a_shallow_clone_works(bubblewrap, project, tmp_path):
    git(project, "tag", "old")
    for number in range(4):
        git(project, "commit", "-q", "--allow-empty", "-m", str(number))
    git(tmp_path, "clone", "-q", "--depth=2", f"file://{project}", "shallow")
    for workspace in (bubblewrap(project, history=2), bubblewrap(tmp_path / "shallow")):
        stored = Stored(workspace)
        async with stored.attempt() as copy:
            assert await output(copy, "git tag; git log --format=%s; git commit -q --allow-empty -m x") == "3\n2"
            await stored.save()
        assert (await copy.changes()).branches == ("main",)
