"""Checkouts as users have them: ignore rules, filters, submodules, thin clones and files that git overlooks."""

import shutil

import pytest

from flowcage import WorkflowError
from flowcage.workspace.changes import read_changes
from flowcage.workspace.ignore_rules import translate
from tests.support.repositories import git, make_repository
from tests.support.workspaces import Stored, output
from tests.workspace.test_apply import TEN, apply

pytestmark = pytest.mark.slow

STATUS = "git status --porcelain"


@pytest.mark.parametrize(
    ("rule", "translated"),
    [
        ("*.log  ", ["*.log"]),
        ("!build/", ["!build/"]),
        ("# a comment", []),
        ("/dist", []),
        ("packages/other/dist", []),
        ("!/packages/shop/", []),
        ("/packages/*/dist/", ["/dist/"]),
        (r"!pack[^x]ges/sh\op/a/*.js", ["!/a/*.js"]),
        ("**/shop/out", ["/**/shop/out", "/out"]),
        ("packages/**", ["/**"]),
    ],
)
def test_a_rule_from_above_a_package(rule, translated):
    assert translate(rule, ["packages", "shop"]) == translated


async def test_a_package_follows_all_ignore_rules_and_shows_nothing_else(bubblewrap, tmp_path):
    files = {".gitignore": "*.top\n/p/shop/out/\n/p/other/private\n", "p/.gitignore": "!kept.*\n", "p/shop/a": ""}
    top = make_repository(tmp_path / "top", files | {"p/other/b": ""})
    (top / ".git/info").mkdir(exist_ok=True)
    (top / ".git/info/exclude").write_text("/p/shop/*.local\n")
    (tmp_path / "ignore").write_text("*.personal\n")
    git(top, "config", "core.excludesFile", str(tmp_path / "ignore"))
    changes = await Stored(bubblewrap(top / "p/shop")).after(
        "mkdir out; touch out/x x.top x.local x.personal kept.top; ! grep -r other .git/info && test ! -e ../other"
    )
    assert changes.files == ("kept.top",)


@pytest.fixture
def filtered(project):
    for name in ("coded", "git-crypt"):
        git(project, "config", f"filter.{name}.clean", "tr a-z n-za-m")
        git(project, "config", f"filter.{name}.smudge", "tr a-z n-za-m")
    (project / ".gitattributes").write_text("*.conf filter=coded\n*.enc filter=git-crypt\n")
    for text in ("older\n", "first\n"):
        for name in ("a.conf", 'odd "[x]\\ é.conf', "moved.conf", "keys.enc"):
            (project / name).write_text(f"{name[0]} {text}")
        (project / "login.conf").write_text("password = dummy\n")
        git(project, "add", ".")
        git(project, "commit", "-m", text)
    (project / "a.conf").write_text("uncommitted\n")
    return project


async def test_filtered_files_are_plain_in_both_directions_and_encrypted_ones_stay_out(kind, filtered):
    stored = Stored(kind(filtered))
    async with stored.attempt() as copy:
        assert await output(copy, f"touch *.conf; {STATUS}; cat *.conf") == "M a.conf\nuncommitted\nm first\no first"
        assert await output(copy, "git stash -q; cat a.conf; rm odd*; git reset -q --hard; cat odd*") == (
            "a first\no first"
        )
        await output(copy, "git stash pop -q; test ! -e keys.enc; git mv moved.conf there.conf; echo new >new.conf")
        await stored.save()
    async with stored.attempt() as copy:
        await output(copy, "echo more >>a.conf; echo new >new.enc; echo guess >keys.enc")
        await stored.save()
    assert "keys.enc, login.conf" in stored.warnings[0]
    changes = await read_changes(stored.base, stored.snapshots)
    assert changes.files == ("a.conf", "moved.conf", "new.conf", "new.enc", "there.conf")
    assert [line.partition(":")[0] for line in changes.left_out] == ["keys.enc"]

    await apply(stored, filtered, "result")
    names = ("a.conf", "there.conf", "new.conf", "new.enc", "keys.enc")
    plain = "uncommitted\nmore\nm first\nnew\nnew\nk first\n"
    assert "".join(git(filtered, "cat-file", "--filters", f"result:{name}") + "\n" for name in names) == plain
    assert git(filtered, "cat-file", "--filters", "result~:a.conf") == "uncommitted"
    assert (await apply(stored, filtered), await apply(stored, filtered)) == (True, False)
    assert "".join((filtered / name).read_text() for name in names) == plain


async def test_a_filtered_file_from_another_commit_never_arrives_in_its_stored_form(bubblewrap, filtered):
    stored = Stored(bubblewrap(filtered))
    await stored.after("git checkout -q HEAD~ -- moved.conf")
    with pytest.raises(WorkflowError, match=r"took moved\.conf from another commit"):
        await apply(stored, filtered)
    await apply(stored, filtered, "result")
    assert git(filtered, "cat-file", "--filters", "result:moved.conf") == "m older"


async def test_submodules_can_be_read_in_every_view_though_the_checkout_is_gone(bubblewrap, project, tmp_path):
    inner = make_repository(tmp_path / "inner", {"deep.txt": "deep\n"})
    library = make_repository(tmp_path / "library", {"code.txt": "code\n", ".gitignore": "*.o\n"})
    for parent, child in ((library, inner), (project, library)):
        git(parent, "-c", "protocol.file.allow=always", "submodule", "add", str(child))
        git(parent, "commit", "-m", "Add a submodule")
    git(project, "-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")
    for name in ("code.txt", "code.o", "id_rsa"):
        (project / "library" / name).write_text("local\n")
    stored = Stored(bubblewrap(project))
    await stored._base()
    shutil.rmtree(project)
    async with stored.attempt() as copy:
        async with copy.worktree("child") as view:
            read = f"{STATUS}; ls library; cat library/code.txt library/inner/deep.txt"
            assert await output(view, read) == "code.txt\ninner\nlocal\ndeep"
        await output(copy, "echo x >library/x.o; echo x >>library/inner/deep.txt; git add -A")
        await stored.save()
    changes = await read_changes(stored.base, stored.snapshots)
    assert (changes.files, changes.branches) == ((), ())
    assert [line.partition(":")[0] for line in changes.left_out] == ["library/inner/deep.txt"]


@pytest.mark.parametrize("lacking", ["blob:none", "tree:0"])
async def test_a_sparse_partial_clone_needs_no_remote(bubblewrap, tmp_path, lacking):
    origin = make_repository(tmp_path / "origin", {"app/main": "first\n", "site/page": "a\n", "site/b": "b\n"})
    git(origin, "config", "uploadpack.allowFilter", "true")
    (origin / "app/main").write_text("second\n")
    (origin / "site/page").write_text("second page\n")
    git(origin, "commit", "-am", "Second")
    git(tmp_path, "clone", "--sparse", f"--filter={lacking}", origin.as_uri(), "thin")
    thin = tmp_path / "thin"
    git(thin, "sparse-checkout", "set", "--sparse-index", "app")
    shutil.rmtree(origin)
    (thin / "notes").mkdir()
    (thin / "notes/todo").write_text("later\n")
    stored = Stored(bubblewrap(thin))
    async with stored.attempt() as copy:
        assert await output(copy, f"{STATUS}; ls") == "?? notes/\napp\nnotes"
        async with copy.worktree("child") as view:
            await output(view, "echo third >app/main; mkdir site; echo new >site/new")
        await output(
            copy, f"git stash -qu; git merge -q {view.branch}; git stash pop -q; git commit -qm x --allow-empty"
        )
        await stored.save()
    async with stored.attempt() as copy:
        assert await output(copy, f"{STATUS}; ls site; echo guess >site/b") == "?? notes/\nnew"
        await stored.save()
    changes = await read_changes(stored.base, stored.snapshots)
    assert changes.files == ("app/main", "site/new")
    assert [line.partition(":")[0] for line in changes.left_out] == ["site/b"]
    assert (await read_changes(stored.base, stored.snapshots, branch=view.branch)).files == changes.files
    await apply(stored, thin, "result")
    assert git(thin, "diff", "--no-renames", "--name-only", "main", "result").split() == [
        "app/main",
        "notes/todo",
        "site/new",
    ]
    assert await apply(stored, thin)
    assert (thin / "site/new").read_text() == "new\n"


async def test_files_that_git_overlooks_are_as_the_user_has_them_but_for_secrets(bubblewrap, tmp_path):
    project = make_repository(tmp_path / "project", dict.fromkeys(["skipped", "assumed", "login", "gone"], TEN))
    git(project, "update-index", "--skip-worktree", "skipped", "login")
    git(project, "update-index", "--assume-unchanged", "assumed", "gone")
    for name, line in (("skipped", "local"), ("assumed", "local"), ("login", "api_key: dummy")):
        (project / name).write_text(TEN.replace("0", line))
    (project / "gone").unlink()
    stored = Stored(bubblewrap(project))
    seen = f"{STATUS}; head -qn1 *"
    async with stored.attempt() as copy:
        assert await output(copy, seen) == "local\n0\nlocal"
        async with copy.worktree("child") as view:
            assert await output(view, seen) == "local\n0\nlocal"
        await output(copy, "sed -i s/9/run/ skipped; git update-index --force-remove assumed")
        await stored.save()
    async with stored.attempt() as copy:
        assert await output(copy, STATUS) == "D  assumed\n?? assumed"
    assert stored.warnings[0].endswith("login")
    assert await apply(stored, project, "result") == ([], [])
    assert git(project, "diff", "--name-only", "main", "result") == "skipped"
    assert git(project, "show", "result:skipped") == TEN.replace("9", "run").strip()
    await apply(stored, project)
    assert (project / "skipped").read_text() == TEN.replace("0", "local").replace("9", "run")
