"""The checks on a call that only the host can make. One that fails is refused, and the script may go on."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

from flowcage.engine.run import warnings
from flowcage.engine.run.setup import Setup
from flowcage.schemas.vetting import unknown_keywords, vet_schema
from flowcage.seam import values
from flowcage.seam.agents import Effort
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.log import Refused
from flowcage.seam.text import clip
from flowcage.wire import messages as m

_CHOICES = {"effort": get_args(Effort), "isolation": ("worktree",)}
_SPARE_REFUSALS = 4096


class Admission:
    def __init__(self, setup: Setup, warn: Callable[[str], None]) -> None:
        self.held_bytes = 0
        """Of the calls that are waiting or running."""
        self._setup = setup
        self._warn = warn
        self._vetted: set[bytes] = set()
        self._refusals = 0

    def refusal(
        self, message: m.Call | m.Shell | m.Ask, size: int = 0, *, reused: bool = False
    ) -> WorkflowError | None:
        """A `reused` call is never refused: it starts no child, and the runner may have taken its answer already."""
        if reused and message.id not in self._setup.history.progress.refusals:
            if isinstance(message, m.Call):
                with suppress(WorkflowError):
                    self._check_agent(message)
            return None
        try:
            match message:
                case m.Call():
                    self._check_agent(message)
                case m.Shell():
                    self._check_command(message)
                case m.Ask():
                    self._check_question(message)
            self._check_room(message.id, size)
        except WorkflowError as refusal:
            # No cap counts these calls, and each costs the host far more than it costs the script.
            self._refusals += 1
            if self._refusals > _SPARE_REFUSALS + self._setup.max_total_agents:
                told = f"{self._refusals} calls were refused, the last with: {refusal}"
                raise WorkflowError(refusal.code, told, limit=refusal.limit) from None
            return refusal.with_traceback(None)
        return None

    def _check_room(self, request_id: int, size: int) -> None:
        most = self._setup.limits.max_queued_bytes
        # One call always fits, so that max_value_bytes alone decides how long a prompt may be.
        had_no_room = request_id in self._setup.history.progress.refusals
        if had_no_room or (size and self.held_bytes and self.held_bytes + size > most):
            if not had_no_room:
                self._setup.journal.append(Refused(request_id))
            raise values.too_large("the size of the calls that are waiting or running", "max_queued_bytes", most)

    def _check_command(self, shell: m.Shell) -> None:
        if self._setup.workspace is None:
            raise invalid(
                "sh() needs a workspace to run in, and this run has none: start it with --workspace DIR --shell, "
                "or Engine(workspace=...)"
            )
        if b"\0" in shell.command or "\0" in (shell.cwd or ""):
            raise invalid("sh(): a command or a folder cannot hold a NUL character")

    def _check_question(self, ask: m.Ask) -> None:
        if not (self._setup.journal.can_suspend or self._setup.default_provider.is_dry_run):
            raise invalid("ask() needs a stored run to wait in: drop --no-store, or give Engine(..., store=PATH)")
        if ask.schema is not None:
            if not ask.schema.startswith("{") or '"$ref"' in ask.schema or '"$schema":' in ask.schema:
                raise WorkflowError(
                    ErrorCode.UNSUPPORTED_SCHEMA, "ask(): the schema must be an object, with no $ref or $schema"
                )
            # Only a child's answer must be an object, so a question's schema is vetted as the one member of one.
            self._vet(b'{"type":"object","properties":{"answer":%s}}' % ask.schema.encode())

    def _check_agent(self, call: m.Call) -> None:
        for name, given in call.options.items():
            choices = _CHOICES.get(name)
            if choices and given not in choices:
                raise invalid(f"agent() option '{name}' must be {' or '.join(choices)}, not {clip(given, 50)!r}")
        if "disallowed_tools" in call.options and not _is_list_of_names(call.options["disallowed_tools"]):
            raise invalid("agent() option 'disallowedTools' must be a list of tools' names")
        if "schema" in call.options:
            self._vet(call.options["schema"].encode())
        for warning in warnings.in_prompt(call.prompt):
            self._warn(warning)

    def _vet(self, text: bytes) -> None:
        digest = hashlib.sha256(text).digest()
        if digest in self._vetted:
            return
        try:
            schema = values.decode(text, self._setup.limits, "the schema")
        except ValueError:
            raise WorkflowError(ErrorCode.UNSUPPORTED_SCHEMA, "agent(): the schema is not JSON") from None
        vet_schema(schema, self._setup.limits.max_schema_nodes)
        # Only the first, since finding the nearest name is slow and a schema may have thousands.
        keyword = next(unknown_keywords(schema), None)
        if keyword is not None:
            self._warn(warnings.unknown_keyword(keyword))
        self._vetted.add(digest)


def _is_list_of_names(text: str) -> bool:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(names, list) and all(isinstance(name, str) and name for name in names)
