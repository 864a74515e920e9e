"""Every code block of the README and the docs runs, unless the line before it says what it needs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?P<excuse><!-- (?:needs|run by): [^\n]+ -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S
)
COMMANDS = {
    "python": ["python"],
    "sh": ["bash", "-e", "-o", "pipefail"],
    "js": ["flowcage", "run", "--dry-run"],
    "toml": ["python", "-c", "import sys, flowcage; flowcage.load_config(sys.argv[1])"],
}
NOT_CODE = {"", "text", "json", "yaml"}


def blocks():
    # The tutorial's blocks build on one another, so it has a test of its own.
    for page in (page for page in PAGES if page.name != "tutorial.md"):
        text = page.read_text(encoding="utf-8")
        for found in BLOCK.finditer(text):
            if not found["excuse"] and found["language"] not in NOT_CODE:
                line = text.count("\n", 0, found.start()) + 1
                yield pytest.param(found["language"], found["code"], id=f"{page.name}:{line}")


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.parametrize(("language", "code"), list(blocks()))
def test_block_runs(language, code, tmp_path):
    # What a snippet writes lands here, not in the checkout.
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__", "tests"))
    snippet = tmp_path / f"snippet.{language}"
    snippet.write_text(code, encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    environment |= {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([*COMMANDS[language], snippet], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)", prose(page)) if not leads_somewhere(link)] == []
