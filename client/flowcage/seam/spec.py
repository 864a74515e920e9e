"""Everything that decides what a run does. The journal stores it, so that an id is enough to resume."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from flowcage.seam import values
from flowcage.seam.dialects import DialectName, select_dialect
from flowcage.seam.errors import invalid
from flowcage.seam.limits import Limits
from flowcage.seam.meta import parse_meta, with_named_phases
from flowcage.seam.spending import check_dollars
from flowcage.seam.text import well_formed


class SubmitOptions(TypedDict, total=False):
    meta: Any
    """Leave it out to use the script's `export const meta` header."""
    args: Any
    """Any JSON. Left out, the script sees `undefined`; `None` is `null`."""
    filename: str | None
    """Shown in errors. Also names a run that has neither `meta` nor a header."""
    subagent_provider: str | None
    max_total_agents: int | None
    budget: int | None
    """In output tokens, over all attempts."""
    max_cost: float | None
    """In US dollars, over all attempts."""
    dialect: DialectName | None
    reuse: str | None
    """The id of an earlier run, or `last`, whose replies serve as far as they still stand."""


class StartOptions(SubmitOptions, total=False):
    parent: Any


class ResumeOptions(StartOptions, total=False):
    script: str
    redo: Sequence[int] | Literal["all"]
    """Run these calls again, by their `seq` in the last attempt."""
    keep_replies: bool
    """Go on with another provider or model, and keep the replies of the old one."""
    keep_failures: bool
    """Replay the calls that failed too, so that only unfinished ones run."""


@dataclass(frozen=True)
class Plan:
    script: str = ""
    filename: str | None = None
    meta: Any = None
    args_json: str = ""
    """Empty for no args."""
    dialect: str | None = None
    subagent_provider: str | None = None
    max_total_agents: int | None = None
    budget: int | None = None
    max_cost: float | None = None
    reuse: str | None = None
    named_after: str | None = field(default=None, compare=False)
    """The run whose names this one's worktrees have, since a reply that is reused may hold such a name."""
    models: dict[str, str] | None = field(default=None, compare=False)
    """The model behind each name that the script could give."""
    folder: str | None = None
    """Of the workspace that the attempt began with, so that it cannot go on without one, or in another."""
    provider: str | None = field(default=None, compare=False)
    """The identity of the provider that the run began with. `None` until then, and for a run of an earlier release."""
    tools: Sequence[str] | None = field(default=None, compare=False)
    """The listed tools that the script may call, so that only an engine which has them goes on with the attempt."""
    needs_scope: bool = field(default=False, compare=False)
    """An engine with `scopes` took it in, so no engine may run it on settings of its own."""


@dataclass(frozen=True)
class Reuse:
    """What a resume chose. It holds for that attempt alone."""

    keep_failures: bool = False
    keep_replies: bool = False
    redo: Sequence[str] | Literal["all"] = ()
    """The keys of the calls that run again."""
    has_own_budget: bool = False
    """Earlier attempts do not count against `budget`. Only the migration sets it, for an attempt that began so."""


@dataclass(frozen=True)
class Launch:
    """Which program began an attempt, and what it needs in order to set up the same engine again."""

    launcher: Literal["sdk", "cli", "dsh"] = "sdk"
    """The children of a `dsh` run are that harness's own, so no worker can go on with it."""
    directory: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The command's flags, with the name of its variable in place of each key."""


@dataclass(frozen=True)
class RunSpec:
    """All that is stored of how an attempt began."""

    plan: Plan = field(default_factory=Plan)
    reuse: Reuse = field(default_factory=Reuse)
    launch: Launch = field(default_factory=Launch)
    scope: str | None = None


def make_plan(base: Plan, script: object, options: Mapping[str, Any], limits: Limits) -> Plan:
    """`base` with `script` and `options` laid over it. Raises for all that can be refused without a sandbox."""
    known = StartOptions.__annotations__
    for name in options.keys() - known:
        guesses = difflib.get_close_matches(name, known, n=1)
        raise TypeError(f"unknown option {name!r}" + (f"; did you mean {guesses[0]!r}?" if guesses else ""))
    changes = {name: value for name, value in options.items() if name not in ("args", "parent")}
    if changes.get("meta") is not None:
        if changes.get("dialect", base.dialect) == "claude-code":
            changes["meta"] = with_named_phases(changes["meta"])
        changes["meta"] = parse_meta(changes["meta"]).model_dump(mode="json", exclude_defaults=True)
    if not isinstance(script, str):
        raise invalid(f"the script must be a string, not {type(script).__name__}")
    script = well_formed(script.removeprefix("\ufeff"))
    if len(script.encode()) > limits.max_script_bytes:
        raise values.too_large("the script", "max_script_bytes", limits.max_script_bytes)
    if "args" in options:
        try:
            changes["args_json"] = values.encode(options["args"], limits, "args", exact=True)
        except ValueError as error:
            raise invalid(str(error)) from None
    if not isinstance(changes.get("reuse"), str | None):
        raise invalid(f"reuse must be a run's id or 'last', not {type(changes['reuse']).__name__}")
    if changes.get("filename") is not None:
        changes["filename"] = well_formed(str(changes["filename"]))
    plan = dataclasses.replace(base, script=script, **changes)
    select_dialect(plan.dialect, has_header=False)
    return plan


def check_numbers(plan: Plan, limits: Limits | None) -> None:
    """Without `limits`, the engine that runs it will check the rest."""
    cap, most = plan.max_total_agents, limits.max_total_agents if limits else 2**31 - 1
    if cap is not None and not (type(cap) is int and 1 <= cap <= most):
        raise invalid(f"max_total_agents must be an integer from 1 to the engine's own limit of {most}, not {cap!r}")
    if plan.budget is not None and not (type(plan.budget) is int and 1 <= plan.budget < 2**53):
        raise invalid(f"budget must be a positive whole number of output tokens, not {plan.budget!r}")
    check_dollars(plan.max_cost)
