"""Writing the patch that puts flowcage wherever a profile of dsh has its own workflow engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from flowcage.seam.errors import misconfigured

HEADER = "# Written by `flowcage dsh patch`. Write it again after dsh, its profile or flowcage has changed or moved.\n"
_THEIRS = "@deepseek-ai/dsh-workflow-ptc"
_JS = "tag:yaml.org,2002:js"


@dataclass(frozen=True)
class _Expression:
    """A JavaScript expression in a profile. dsh evaluates it, and here it is only copied."""

    source: str


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor(_JS, lambda _, node: _Expression(node.value))
_Dumper.add_representer(_Expression, lambda dumper, data: dumper.represent_scalar(_JS, data.source))
# Quoted, since dsh's version of YAML reads some bare words as numbers that ours does not.
_Dumper.add_representer(str, lambda dumper, data: dumper.represent_scalar("tag:yaml.org,2002:str", data, '"'))


def make_patch(profile: str, command: Sequence[str], flags: Sequence[str]) -> str:
    """Build the patch for a `profile` as `dsh --dump-config` prints it. `command` and `flags` start a run's process."""
    try:
        rows = yaml.load(profile, _Loader)
    except yaml.YAMLError as error:
        raise misconfigured(f"dsh printed a profile that is not YAML: {error}") from None
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise misconfigured("what that command printed is not a profile of dsh; check --dsh")
    launch = {"command": list(command), "flags": list(flags)}
    patch: list[dict[str, Any]] = []
    inserted = [{"id": "flowcage-guard", "name": _module("guard.mjs")}]
    for row in rows:
        ours = _replaced(row, launch)
        if ours == row:
            continue
        if "id" not in row:
            raise misconfigured(f"the row of {row.get('name')} in dsh's profile has no id, so no patch can change it")
        if row.get("name") == _THEIRS:
            # A patch cannot change a row's module.
            patch.append({"id": row["id"], "disabled": True})
            inserted.append(ours | {"id": f"flowcage-{row['id']}"})
        else:
            # A patch cannot change part of an agent preset, so it repeats the whole config.
            patch.append({"id": row["id"], "config": ours["config"]})
    if not patch:
        raise misconfigured(
            f"that profile has no {_THEIRS} to replace: it is patched already, has no workflows, "
            "or is of another version of dsh than 0.2.1"
        )
    return HEADER + yaml.dump([*patch, {"insert": inserted}], Dumper=_Dumper, sort_keys=False, width=2**30)


def _replaced(node: Any, launch: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_replaced(item, launch) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("name") != _THEIRS:
        return {key: _replaced(value, launch) for key, value in node.items()}
    if node.get("disabled") is True:
        return node
    # The row's own settings, which choose the provider and the limits, are passed on.
    return node | {"name": _module("engine.mjs"), "config": launch | {"settings": node.get("config") or {}}}


def _module(name: str) -> str:
    return Path(__file__).with_name(name).absolute().as_uri()
