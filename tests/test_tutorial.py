"""The tutorial, typed into one shell from top to bottom. Each `text` block holds lines that the step before prints."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import Cli
from tests.support.workspaces import workspace_kind

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
BLOCK = re.compile(r"(?:Save it as `(?P<file>[^`]+)`:\n\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```$", re.M | re.S)
VARIES = re.compile(r"\b[0-9a-f]{16}\b|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
END_OF_STEP = "-- end of step --"


def lines(text):
    return VARIES.sub("", text).splitlines()


@pytest.mark.slow
def test_it_goes_as_written(tmp_path):
    workspace_kind("bubblewrap")
    steps, promised = [], []
    for block in BLOCK.finditer(PAGE.read_text(encoding="utf-8")):
        if block["language"] == "text":
            promised[-1] = lines(block["code"])
        else:
            steps.append(
                f"printf %s {shlex.quote(block['code'])} > {block['file']}" if block["file"] else block["code"]
            )
            promised.append([])
    assert sum(map(bool, promised)) == 6
    cli = Cli(tmp_path)
    done = subprocess.run(
        ["timeout", "100", "bash", "-e", "-o", "pipefail", "-c", f"\necho '{END_OF_STEP}'\n".join(steps)],
        cwd=cli.cwd,
        env=cli.env | {"PATH": f"{Path(sys.executable).parent}:{cli.env['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    for expected, printed in zip(promised, done.stdout.split(END_OF_STEP), strict=True):
        assert [line for line in expected if line not in lines(printed)] == [], printed
