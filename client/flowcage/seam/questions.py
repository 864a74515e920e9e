"""What a run asks a person."""

import hashlib
import re
from typing import Any

from pydantic import ConfigDict, Field

from flowcage.seam.errors import invalid
from flowcage.seam.model import Frozen, Text

_YES_OR_NO = re.compile(r"\s*(?:(y|yes)|no?(?:[:,]\s*(.*?))?)\s*", re.IGNORECASE | re.DOTALL)


def question_id(key: str) -> str:
    """`key` names a question in every attempt."""
    return hashlib.sha256(key.encode()).hexdigest()[:12]


class Question(Frozen):
    """From `ask()`, or with `tool` set, a tool call that waits for approval. The script or a model wrote its text."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    id: str
    text: Text
    answer_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    """The JSON Schema that an answer must fit. Without one, it is text."""
    expires_at: float | None = None
    tool: Text | None = None
    arguments: Any = None
    """Exactly what the tool will be given."""
    seq: int | None = None
    """The child that wants the tool, or the script's own call of it."""
    by_script: bool = False
    """The script calls the tool itself, as `tools.NAME()`."""

    @property
    def is_yes_or_no(self) -> bool:
        kind = (self.answer_schema or {}).get("type")
        return self.tool is not None or kind in ("boolean", ["boolean"])


class Approval(Frozen):
    granted: bool
    reason: Text = ""

    @staticmethod
    def read(answer: object) -> "Approval":
        """Anything that is not clearly a yes or a no is an error."""
        word = {True: "yes", False: "no"}[answer] if isinstance(answer, bool) else answer
        found = _YES_OR_NO.fullmatch(word) if isinstance(word, str) else None
        if found:
            return Approval(granted=bool(found[1]), reason=found[2] or "")
        raise invalid("a tool call is answered with true or 'yes', or with false, 'no' or 'no: the reason'")
