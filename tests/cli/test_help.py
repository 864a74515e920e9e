from importlib.metadata import version

SLOW = {"anyio", "asyncio", "docker", "google", "h2", "markdown_it", "mcp", "pydantic", "pygments", "sqlite3"}


def test_help_imports_nothing_slow(cli):
    done = cli.spawn("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "resume" in done.stdout
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & SLOW


def test_version(cli):
    assert cli("--version").stdout == f"flowcage {version('flowcage')}\n"
