"""A worktree, and a view of a branch, are private views of the project at its own path."""

import asyncio
import random

import pytest

from flowcage import WorkflowError
from flowcage.workspace.bubblewrap.disk import LocalDisk, disks_folder
from flowcage.workspace.changes import read_changes
from tests.support.repositories import make_repository
from tests.support.workspaces import Stored, output

pytestmark = pytest.mark.slow

# All that `pip install --user -e .` leaves.
INSTALL = 'site=$(python3 -m site --user-site); mkdir -p "$site" && echo "$PWD/src" >"$site/shop.pth"'
TEST = "cd / && python3 -c 'import shop; print(shop.TOTAL)'"


@pytest.fixture(params=["overlays", "copies"])
def either_bubblewrap(request, bubblewrap, monkeypatch):
    async def no_overlays(self):
        return False

    if request.param == "copies":
        monkeypatch.setattr(LocalDisk, "_try_overlays", no_overlays)
    return bubblewrap


async def test_a_test_tests_the_code_of_its_own_view(kind, tmp_path):
    files = {".gitignore": "__pycache__/\nbuilt/\n", "src/shop.py": "TOTAL = 0\n", "notes.txt": "committed\n"}
    stored = Stored(kind(make_repository(tmp_path / "shop", files), setup=INSTALL))

    async def child(total):
        async with copy.worktree(str(total)) as view:
            seen = await output(view, "pwd; cat built/warm /tmp/made; git status --short")
            assert seen == f"{copy.folder}\nwarm\nmade\n M notes.txt"
            await output(view, f"echo 'TOTAL = {total}' >src/shop.py; echo {total} | tee built/warm ~/mine /tmp/made")
            assert await output(view, TEST) == str(total)
        return view.branch

    async with stored.attempt() as copy:
        await output(copy, "mkdir built; echo warm >built/warm; echo made >/tmp/made; echo uncommitted >notes.txt")
        assert await output(copy, TEST) == "0"
        first, second = await asyncio.gather(child(1), child(2))
        assert await output(copy, f"cat built/warm /tmp/made; ls ~; {TEST}") == "warm\nmade\n0"
        async with copy.view_of(first) as view:
            assert await output(view, f"cat notes.txt; echo x >notes.txt; {TEST}") == "uncommitted\n1"
        # The branch holds only the child's work, so it merges though the checkout has uncommitted changes.
        assert await output(copy, f"git merge -q {second}; git status --short; {TEST}") == "M notes.txt\n2"
        assert await output(copy, "git worktree list | wc -l") == "1"
        await stored.save()
    assert (await read_changes(stored.base, stored.snapshots, branch=first)).files == ("src/shop.py",)
    assert stored.warnings == []


async def test_a_sibling_may_take_a_snapshot_while_a_worktree_closes(bubblewrap, project, monkeypatch):
    found = []
    async with Stored(bubblewrap(project)).attempt() as copy, copy.worktree("key") as view:
        destroy = view.instance.destroy

        async def scan_first():
            found.append(await copy.scan_unrecorded(view.name))
            await destroy()

        monkeypatch.setattr(view.instance, "destroy", scan_first)
    assert [each.written for each in found] == [[]]


async def test_a_fix_to_an_uncommitted_bug_is_on_its_branch(bubblewrap, project):
    (project / "a.txt").write_text("a bug\n")
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        async with copy.worktree("key") as view:
            await output(view, "git checkout a.txt")
        async with copy.view_of(view.branch) as trial:
            assert await output(trial, "cat a.txt") == "one"
        with pytest.raises(WorkflowError, match="has no branch '--all'"):
            async with copy.view_of("--all"):
                pass
        await stored.save()
    assert b"-a bug\n+one\n" in (await read_changes(stored.base, stored.snapshots, branch=view.branch)).patch


async def test_a_worktree_of_a_busy_checkout_has_all_of_it_and_none_of_that_is_its_work(bubblewrap, project):
    async with Stored(bubblewrap(project, max_changes_mb=1)).attempt() as copy:
        await output(copy, "mkdir empty; head -c 600K /dev/zero | tee one >two; sleep 99 >/dev/null 2>&1 &")
        async with copy.worktree("key") as view:
            await output(view, "ls -d empty one two && echo x >>a.txt")
        assert await output(copy, f"git diff --name-only HEAD {view.branch}") == "a.txt"


async def test_an_ignored_file_that_a_child_wrote_stays_work_in_a_worktree(bubblewrap, project):
    async with Stored(bubblewrap(project)).attempt() as copy:
        await copy.write("built/notes", b"first")
        async with copy.worktree("key") as view:
            await view.write("built/notes", b"second")
            await output(view, "echo x >>a.txt; git add a.txt")
        assert await output(copy, f"git show {view.branch}:built/notes") == "second"


@pytest.mark.parametrize(
    ("work", "take", "is_named"),
    [
        ("echo x >>a.txt", "git merge -q --no-ff {}", True),
        ("echo x >>a.txt", "git merge -q {0} && git branch -qd {0}", True),
        ("echo x >>a.txt", "git merge -q --squash {}", True),
        ("", "", True),
        ("echo x >>a.txt", "echo a better fix >>a.txt", False),
    ],
    ids=["merged", "merged-and-deleted", "squashed", "all-of-its-work", "rejected"],
)
async def test_what_a_worktree_left_out_is_named_unless_it_was_rejected(bubblewrap, project, work, take, is_named):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        async with copy.worktree("key") as view:
            await output(view, f"git init -q inner; {work}")
        await output(copy, take.format(view.branch))
        await stored.save()
    note = "inner/: it is a repository of its own"
    assert (await read_changes(stored.base, stored.snapshots)).left_out == (f"{note} ({view.branch})",) * is_named


async def test_the_run_names_the_ignored_files_that_went_with_its_worktrees(bubblewrap, project):
    stored = Stored(bubblewrap(project))
    async with stored.attempt() as copy:
        for work in ("touch built/report", "touch built/app; echo x >>a.txt", "touch built/app"):
            async with copy.worktree(work) as view:
                await output(view, f"mkdir built; {work}")
        await stored.save()
    ignored = (await read_changes(stored.base, stored.snapshots)).ignored
    assert ignored == ("built/app: gone with its worktree", "built/report: gone with its worktree")


async def test_finished_worktrees_are_freed_and_so_is_the_disk_at_the_end(either_bubblewrap, project):
    before = set(disks_folder().glob("*"))
    async with Stored(either_bubblewrap(project, disk_mb=24)).attempt() as copy:
        for number in range(4):
            async with copy.worktree(str(number)) as view:
                await output(view, "mkdir built; head -c 10M /dev/zero >built/app; chmod 0 built; echo x >>a.txt")
        assert len(set(disks_folder().glob("*")) - before) == 1
    assert set(disks_folder().glob("*")) <= before


async def test_each_worktree_starts_with_all_of_the_checkouts_files_as_they_are_then(either_bubblewrap, project):
    """Ignored files, since git would put the others right. The dependencies are a layer of their own."""
    (project / ".gitignore").write_text("node_modules/\n")
    (project / "package.json").write_text("{}")
    for path in ("a/a/a", "a/b", "b/a", "b/b/b"):
        (project / "node_modules" / path).parent.mkdir(parents=True, exist_ok=True)
        (project / "node_modules" / path).write_text(path)
    everything = "cd node_modules; find . -printf '%p %y %m %l\\n' | sort; grep -r . . | sort"
    chance = random.Random(7)

    def change():
        one, other = ("/".join(chance.choices("ab", k=chance.randint(1, 3))) for _ in range(2))
        text = chance.randrange(1000)
        steps = [f"echo {text} >{one}", f"rm -r {one}", f"mkdir -p {one}", f"mv {one} {other}", f"ln -s /x {one}"]
        return chance.choice([*steps, f"rm -r {one}; mkdir {one}; echo {text} >{one}/b", f"chmod 750 {one}"])

    async with Stored(either_bubblewrap(project)).attempt() as copy:
        first, at_first = await copy.enter_worktree("first"), await output(copy, everything)
        assert "./b/b/b:b/b/b" in at_first
        for number in range(18):
            changes = "; ".join(change() for _ in range(4))
            await copy.run(f"cd node_modules; {changes}")
            async with copy.worktree(str(number)) as view:
                assert await output(view, everything) == await output(copy, everything), changes
        assert await output(first, everything) == at_first
    assert (project / "node_modules/b/b/b").read_text() == "b/b/b"
