"""The checks on a call that only the host can make. One that fails is refused, and the script may go on."""

import hashlib
import json
import re

from flowcage.engine.run import warnings
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.threads import Thread
from flowcage.schemas.vetting import unknown_keywords, vet_schema
from flowcage.seam import values
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.limits import Limits
from flowcage.seam.options import option_problem
from flowcage.seam.text import clip
from flowcage.seam.workspace import Warn
from flowcage.wire import messages as m

# What `git check-ref-format --branch` refuses, and its shorthands.
_NOT_A_BRANCH = re.compile(r"[\0-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|(\A|/)\.|\.lock(/|\Z)|\A[-/]|[./]\Z|\A@?\Z")


def check_request(
    message: m.AnyCall | m.Ask, thread: Thread | None, setup: Setup, vetted: set[bytes], warn: Warn
) -> None:
    """Raises the refusal. `vetted` has the digests of the run's schemas that have passed, and is added to."""
    match message:
        case m.Call():
            _check_options(message.options)
            if thread is not None:
                thread.check(message.options)
                setup.default_provider.serving(message.options.get("agent_type")).vet_thread(thread.name)
            most = setup.limits.agent_timeout_ms
            if message.timeout_ms and most and message.timeout_ms > most:
                warn(f"timeoutMs can only lower the host's agent_timeout_ms ({most}), which holds in its place")
            if "schema" in message.options:
                _vet(message.options["schema"].encode(), setup.limits, vetted, warn)
            for warning in warnings.in_prompt(message.prompt):
                warn(warning)
        case m.Shell():
            _check_command(message, setup)
        case m.Tool() if setup.tools is None:
            raise invalid(
                f"tools.{clip(message.name, 80)}(): the host has listed no tools for scripts; Engine(tools=[...]) or "
                "flowcage.toml lists them"
            )
        case m.Ask():
            _check_question(message, setup)
            if message.schema is not None:
                # Only a child's answer must be an object, so a question's schema is vetted as the one member of one.
                holder = b'{"type":"object","properties":{"answer":%s}}' % message.schema.encode()
                _vet(holder, setup.limits, vetted, warn)


def _check_options(options: dict[str, str]) -> None:
    for name, given in options.items():
        if problem := option_problem(name, given):
            raise invalid(problem)
    if "disallowed_tools" in options and not _is_list_of_names(options["disallowed_tools"]):
        raise invalid("agent() option 'disallowedTools' must be a list of tools' names")


def _check_command(shell: m.Shell, setup: Setup) -> None:
    if setup.workspace is None:
        raise invalid(
            "sh() needs a workspace to run in, and this run has none: start it with --workspace DIR --shell, "
            "or Engine(workspace=...)"
        )
    if b"\0" in shell.command or "\0" in (shell.cwd or ""):
        raise invalid("sh(): a command or a folder cannot hold a NUL character")
    if shell.branch is not None and _NOT_A_BRANCH.search(shell.branch):
        raise invalid(
            f"sh() option 'branch' must be the name of a git branch, not {clip(shell.branch, 80)!r}: "
            "give the name alone, with no white space around it, or leave the option out to run in the checkout"
        )


def _check_question(ask: m.Ask, setup: Setup) -> None:
    if not (setup.journal.can_suspend or setup.default_provider.is_dry_run):
        raise invalid("ask() needs a stored run to wait in: drop --no-store, or give Engine(..., store=PATH)")
    schema = ask.schema
    if schema is not None and (not schema.startswith("{") or '"$ref"' in schema or '"$schema":' in schema):
        raise WorkflowError(
            ErrorCode.UNSUPPORTED_SCHEMA, "ask(): the schema must be an object, with no $ref or $schema"
        )


def _vet(text: bytes, limits: Limits, vetted: set[bytes], warn: Warn) -> None:
    digest = hashlib.sha256(text).digest()
    if digest in vetted:
        return
    try:
        schema = values.decode(text, limits, "the schema")
    except ValueError:
        raise WorkflowError(ErrorCode.UNSUPPORTED_SCHEMA, "agent(): the schema is not JSON") from None
    vet_schema(schema, limits.max_schema_nodes)
    # Only the first, since finding the nearest name is slow and a schema may have thousands.
    keyword = next(unknown_keywords(schema), None)
    if keyword is not None:
        warn(warnings.unknown_keyword(keyword))
    vetted.add(digest)


def _is_list_of_names(text: str) -> bool:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(names, list) and all(isinstance(name, str) and name for name in names)
