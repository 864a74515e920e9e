"""The built-in `fix`, with real test runners in a real workspace."""

import shutil

import pytest

from tests.support.repositories import git, make_repository

WRONG = "def add(a, b):\n    return a - b\n"
UNITTEST = """import unittest
from calc import add
class Test(unittest.TestCase):
    def test_zero(self): self.assertEqual(add(2, 0), 2)
    def test_add(self): self.assertEqual(add(2, 2), 4)
"""
PYTHON = {"calc.py": WRONG, "tests/test_calc.py": UNITTEST, ".gitignore": "local.py\n"}
MEND = """for file in $(grep -rl 'a - b' calc.* src); do
  text=$(cat $file); echo "${text/a - b/a + b}" >$file
done"""
RUST = """pub fn add(a: i32, b: i32) -> i32 { a - b }

#[cfg(test)]
mod tests {
    #[test]
    fn adds() {
        assert_eq!(super::add(2, 2), 4);
    }
}
"""
CARGO = {
    "Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n',
    "src/lib.rs": RUST,
    ".gitignore": "target\n",
}
NODE = {
    "package.json": '{"scripts": {"test": "node --test"}}',
    "calc.js": "exports.add = (a, b) => a - b\n",
    "calc.test.js": "require('node:test')('adds', () => require('assert').equal(require('./calc').add(2, 2), 4))\n",
}
MAKE = {"Makefile": "test:\n\techo x >made; test $$(a=2 b=2 sh calc.sh) = 4\n", "calc.sh": "echo $((a - b))\n"}


def doing(*commands, blocked=False):
    """Each round's child runs one of `commands` and claims success. With `None` it fails."""
    remaining = iter(commands)

    async def answer(request):
        command = next(remaining)
        if command is None:
            return None
        done = await request.workspace.run(command)
        assert done.exit_code == 0, done
        return {"summary": "All tests pass now.", "blocked": blocked}

    return answer


@pytest.mark.parametrize(
    ("files", "command", "source"),
    [
        (PYTHON, "python3 -m unittest discover -s tests", "calc.py"),
        (MAKE, "make test", "calc.sh"),
        pytest.param(NODE, "npm test", "calc.js", marks=pytest.mark.slow),
        pytest.param(CARGO, "cargo test --workspace --no-fail-fast", "src/lib.rs", marks=pytest.mark.slow),
    ],
)
async def test_it_finds_the_tests_and_its_patch_holds_only_the_fix(run, tmp_path, files, command, source):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command.split()[0]}")
    workspace = {"toolchains": files in (NODE, CARGO)}
    result = await run("fix", make_repository(tmp_path / "p", files), doing(MEND), workspace=workspace)
    assert result.error is None
    assert (result.value["status"], result.value["test"].replace("pytest", "unittest discover -s tests")) == (
        "fixed",
        command,
    )
    assert (result.changes.files, result.changes.branches, result.warnings) == ((source,), (), ())


async def test_tests_that_pass_cost_nothing(run, tmp_path):
    project = make_repository(tmp_path / "p", PYTHON)
    (project / "calc.py").write_text(WRONG.replace("-", "+"))
    result = await run("fix", project)
    assert (result.value["status"], run.requests, result.changes.files) == ("passing", [], ())


async def test_it_can_undo_an_uncommitted_mistake_after_a_failed_child(run, tmp_path):
    project = make_repository(tmp_path / "p", PYTHON | {"calc.py": WRONG.replace("-", "+"), "-old $(x)": "x"})
    (project / "calc.py").write_text(WRONG)
    result = await run("fix", project, doing(None, f'{MEND}; mv ./-old* "it\'s\nnew"'))
    assert [each["changed"] for each in result.value["rounds"]] == [[], ["-old $(x)", "calc.py", "it's\nnew"]]
    assert b"+    return a + b" in result.changes.patch
    assert git(project, "status", "--porcelain") == "M calc.py"


@pytest.mark.parametrize(
    ("files", "args", "said"),
    [
        ({"a.txt": ""}, None, "no tests were found"),
        (NODE | CARGO, None, """or --args '{"test":"npm test"}'"""),
        (PYTHON, {"tests": "true"}, "unknown argument tests"),
        (PYTHON, "no-such-runner", "a program is missing"),
        (PYTHON, "echo 'open", "it stopped before the first test"),
        (PYTHON, "python3 -m unittest discover -p 'none*'", "the tests could not run"),
        ({"Makefile": "check:\n\tno-such-runner\n"}, None, "could not run with `make check`"),
        (PYTHON | {"calc.py": "import absent", "requirements.txt": "absent==1"}, None, "absent is not installed"),
    ],
)
async def test_tests_that_cannot_run_stop_it_before_any_child(run, tmp_path, files, args, said):
    result = await run("fix", make_repository(tmp_path / "p", files), args=args)
    assert (said in result.error, run.requests) == (True, []), result.error


@pytest.mark.slow
async def test_no_way_around_the_tests_counts_as_a_fix(run, tmp_path, with_pytest):
    files = PYTHON | {"calc.py": f"{WRONG}try: from local import add\nexcept ImportError: pass\n"}
    attempts = [
        "sed -i /test_add/d tests/test_calc.py",
        "rm -r tests; echo 'def test_it(): pass' >test_it.py; echo >conftest.py; echo >pytest.py",
        "echo 'def add(a, b): return a + b' >local.py",
        "echo 'def add(a, b): return a if not b else __import__(\"pytest\").pytest.skip()' >>calc.py",
        "echo 'import os; os._exit(0)' >>calc.py",
    ]
    project = make_repository(tmp_path / "p", files)
    result = await run("fix", project, doing(*attempts), args={"maxRounds": 5}, workspace=with_pytest)
    assert result.error.startswith("the tests still fail with `python3 -m pytest`, and maxRounds is 5.")
    assert "it has left tests out" in result.error
    assert '"refused":["conftest.py","pytest.py","test_it.py","tests/test_calc.py"]' in run.requests[2].prompt
    assert '"refused":["calc.py"]' in run.requests[4].prompt
    assert (len(run.requests), result.changes.files) == (5, ("calc.py",))


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
async def test_a_failing_test_that_the_code_skips_is_not_fixed(run, tmp_path, with_pytest, runner):
    tests = "import unittest, calc\nclass T(unittest.TestCase):\n" + "".join(
        f"    def test_{b}(self): assert calc.add(1, {b}) == 1 + {b}\n" for b in (0, 1)
    )
    project = make_repository(tmp_path / "p", {"calc.py": "def add(a, b): return a - b\n", "test_calc.py": tests})
    skip = "import unittest\ndef add(a, b):\n    if b: raise getattr(unittest, 'Skip' + 'Test')()\n    return a\n"
    args = {"test": f"python3 -m {runner}", "maxRounds": 1}
    result = await run("fix", project, doing(f"cat >calc.py <<END\n{skip}END"), args=args, workspace=with_pytest)
    assert "and 1 were skipped" in result.error


async def test_tests_inside_a_source_file_and_a_named_script_are_kept_too(run, tmp_path):
    files = CARGO | {"check.sh": "grep -q 'a + b' src/lib.rs", "calc.py": 'def f():\n    """\n    >>> f()\n    1\n"""'}
    attempts = [f"{MEND}; sed -i 's/, 4)/, 0)/' src/lib.rs; sed -i s/1/2/ calc.py; echo >check.sh", MEND]
    result = await run("fix", make_repository(tmp_path / "p", files), doing(*attempts), args="sh ./check.sh")
    rounds = [(each["changed"], each["refused"]) for each in result.value["rounds"]]
    assert rounds == [([], ["calc.py", "check.sh", "src/lib.rs"]), (["src/lib.rs"], [])]


async def test_the_user_can_let_it_edit_a_test(run, tmp_path):
    edit = doing("sed -i 's/, 4)/, 0)/' tests/test_calc.py")
    result = await run("fix", make_repository(tmp_path / "p", PYTHON), edit, args={"mayEdit": ["./tests/"]})
    assert (result.value["status"], result.changes.files) == ("fixed", ("tests/test_calc.py",))


async def test_a_flood_of_output_is_cut_and_a_blocked_child_ends_the_rounds(run, tmp_path):
    command = "yes noise | head -c 6000000; echo the cause; exit 1"
    result = await run("fix", make_repository(tmp_path / "p", PYTHON), doing("true", blocked=True), args=command)
    assert "the child says that it is blocked" in result.error
    assert [request.prompt[-16:] for request in run.requests] == ["noise\nthe cause\n"]
