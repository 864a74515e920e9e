"""A tool for scripts that opens a pull request on GitHub. tools.toml lists it, and open.js calls it.

It reads GITHUB_REPOSITORY (OWNER/NAME), GITHUB_TOKEN and, for GitHub Enterprise, GITHUB_API_URL. The script chooses
none of these, and never sees the token.
"""

import json
import os
from dataclasses import dataclass
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from flowcage import current_request


@dataclass
class PullRequest:
    number: int
    url: str


def open_pull_request(branch: str, title: str, body: str, base: str = "main") -> PullRequest:
    """Open a pull request from a branch that has been pushed to the repository."""
    head = f"{os.environ['GITHUB_REPOSITORY'].partition('/')[0]}:{branch}"
    # If the host is killed before the result is stored, this is called again with the same key. GitHub takes no such
    # key, so it goes into the body, where a second try finds it even if the pull request has been closed since.
    mark = f"<!-- flowcage: {current_request().tool_call_key} -->"
    earlier = _pulls(query={"head": head, "state": "all", "per_page": 100})
    pull = next((each for each in earlier if mark in (each["body"] or "")), None)
    if pull is None:
        pull = _pulls(create={"head": head, "base": base, "title": title, "body": f"{body}\n\n{mark}"})
    return PullRequest(pull["number"], pull["html_url"])


def _pulls(*, query: dict[str, Any] | None = None, create: dict[str, Any] | None = None) -> Any:
    api = os.environ.get("GITHUB_API_URL", "https://api.github.com")
    url = f"{api}/repos/{os.environ['GITHUB_REPOSITORY']}/pulls" + (f"?{urlencode(query)}" if query else "")
    headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json"}
    request = Request(url, json.dumps(create).encode() if create else None, headers)
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GITHUB_TOKEN']}")
    try:
        with urlopen(request, timeout=30) as response:
            return json.load(response)
    except HTTPError as error:
        raise RuntimeError(f"GitHub answered {error.code}: {error.read(1000).decode(errors='replace')}") from None
