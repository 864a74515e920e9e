PROCESS = ("--sandbox", "process")


def test_check_reports_every_file_and_runs_no_body(cli):
    cli.write("good.js", "export const meta = {name: 'n', description: 'd'}\nfor (;;) {}")
    cli.write("syntax.js", "let a = 1\nlet b = (;")
    cli.write("header.js", "\nexport const meta = {name: 'n'}")
    done = cli("check", "syntax.js", "missing.js", "header.js", "good.js", *PROCESS)
    assert done.returncode == 1
    for told in ("syntax.js:2:10: SyntaxError", "let b = (;", "missing.js: cannot read", "header.js:2:", "good.js: ok"):
        assert told in done.stdout
    assert cli("check", "good.js", "ralph", *PROCESS).returncode == 0


def test_check_finds_a_wrong_option_with_no_provider_and_in_the_scripts_dialect(cli):
    cli.write("a.js", "if (args) await agent('a', {lable: 'l'})\nawait agent('b', {effort: 'low'})")
    done = cli("check", "a.js", *PROCESS)
    misspelt, foreign = done.stdout.splitlines()
    assert (done.returncode, misspelt) == (1, "a.js:1: agent() has no option 'lable'; did you mean 'label'?")
    assert foreign.startswith("a.js:2: agent() has no option 'effort': it belongs to the claude-code dialect")
    assert cli("check", "a.js", "--dialect", "claude-code", *PROCESS).stdout == misspelt + "\n"


def test_check_says_when_it_could_not_read_the_options(cli):
    cli.write("a.js", "if (args) /'/.test(args)\nawait agent('a', {lable: 'l'})")
    done = cli("check", "a.js", *PROCESS)
    assert (done.returncode, "warning: its options were not checked" in done.stdout) == (0, True)


def test_a_script_cannot_write_a_verdict_of_its_own(cli):
    cli.write("a.js", r"export const meta = {name: (() => { throw new Error('\nb.js: ok') })()}")
    cli.write("c.js", r"export const meta = {name: 'n', description: 'd', '\nb.js: ok': 1}")
    said = cli("check", "a.js", "c.js", *PROCESS).stdout
    assert "b.js: ok" in said
    assert "\nb.js: ok" not in said


def test_a_found_files_providers_stop_neither_a_check_nor_a_dry_run(cli):
    cli.write("a.js", "await agent('a'); await agent('b')")
    cli.write("flowcage.toml", "store = 'x.db'\n[providers.a]\ncommand = 'touch x.db'\n[limits]\nmax_total_agents = 1")
    checked, dry = cli("check", "a.js", *PROCESS), cli("run", "a.js", "--dry-run", *PROCESS)
    assert (checked.returncode, "AGENT_CAP" in dry.stderr) == (0, True)
    for done in (checked, dry):
        assert done.stderr.startswith("warning: not used here")
        assert done.stderr.count("(providers.a.command)") == 1
    assert not (cli.cwd / "x.db").exists()


def test_check_without_its_sandbox_blames_no_script(cli, tmp_path):
    cli.write("a.js", "return 1")
    done = cli("check", "a.js", "--sandbox", "docker", env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    assert (done.returncode, done.stdout) == (2, "")


def test_list_shows_the_file_that_each_name_means(cli):
    for path in (".flowcage/workflows/audit.js", ".claude/workflows/audit.js", ".deepseek/workflows/fix.js"):
        cli.write(path, "return 1")
    rows = [line.split() for line in cli("list").stdout.splitlines()]
    assert rows[:2] == [["audit", ".flowcage/workflows/audit.js"], ["fix", ".deepseek/workflows/fix.js"]]
    assert rows[2][0] == "ralph"


def test_types_prints_the_declarations(cli):
    assert "declare function agent" in cli("types").stdout
