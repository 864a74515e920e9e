"""What the two ends say to each other. `protos/runner.proto` explains each field.

A text that may be long stays UTF-8, since one emoji makes a `str` four bytes a character.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from flowcage.seam.dialects import Dialect
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import Limits

Answer = str | WorkflowError
"""What a request gets: a value as JSON, or the error that its hook throws."""


def violation(what: str) -> WorkflowError:
    return WorkflowError(ErrorCode.PROTOCOL_VIOLATION, f"the sandbox broke the protocol and was stopped: {what}")


@dataclass(slots=True)
class Rehearse:
    pass


@dataclass(slots=True)
class Prepare:
    script: str
    filename: str
    refuse_header: bool
    limits: Limits


@dataclass(slots=True)
class Go:
    args_json: str
    dialect: Dialect
    max_total_agents: int
    budget: int | None
    seed: str | None
    """Only a journalled run has one."""
    readings: Sequence[float] = ()


@dataclass(slots=True)
class Reply:
    id: int
    answer: Answer
    spent: int = 0
    refused: bool = False
    turn: str = ""
    readings: Sequence[float] = ()


@dataclass(slots=True)
class Offer(Reply):
    """Its `id` is 0 if the request has not been made yet."""


@dataclass(slots=True)
class Ping:
    nonce: int


@dataclass(slots=True)
class Cancel:
    pass


HostMessage = Rehearse | Prepare | Go | Reply | Offer | Ping | Cancel
FIRST_TURN = "start"


@dataclass(slots=True)
class Prepared:
    header: bytes


@dataclass(slots=True)
class Call:
    id: int
    prompt: bytes
    options: dict[str, str]
    """All that may affect the reply, named as in `AgentRequest`."""
    label: str | None = None
    phase: str | None = None
    stall_ms: int | None = None
    timeout_ms: int | None = None


@dataclass(slots=True)
class Tool:
    id: int
    arguments: bytes
    name: str = ""
    phase: str | None = None
    turn: str = ""


@dataclass(slots=True)
class Shell:
    id: int
    command: bytes
    cwd: str | None = None
    timeout_ms: int | None = None
    phase: str | None = None
    branch: str | None = None


@dataclass(slots=True)
class Ask:
    id: int
    text: bytes
    schema: str | None = None
    timeout_ms: int | None = None


@dataclass(slots=True)
class Sleep:
    id: int
    ms: int


@dataclass(slots=True)
class Unsleep:
    id: int


@dataclass(slots=True)
class Load:
    id: int
    target: bytes
    by_path: bool


@dataclass(slots=True)
class Phase:
    title: bytes


@dataclass(slots=True)
class Log:
    message: bytes


@dataclass(slots=True)
class Surplus:
    hook: bytes


@dataclass(slots=True)
class Dropped:
    error: bytes
    in_pipeline: bool
    index: int
    stage: int


@dataclass(slots=True)
class Clock:
    turn: str
    readings: list[float]


@dataclass(slots=True)
class Taken:
    id: int


@dataclass(slots=True)
class Pong:
    nonce: int


@dataclass(slots=True)
class Completed:
    value_json: bytes
    nothing: bool = False


@dataclass(slots=True)
class Failed:
    error: bytes
    code: str = ""
    limit: str = ""
    request: int = 0
    """The id of the request that was answered with this error, if any."""


AnyCall = Call | Shell | Tool
ScriptMessage = (
    AnyCall | Ask | Sleep | Unsleep | Load | Phase | Log | Surplus | Dropped | Clock | Taken | Completed | Failed
)
RunnerMessage = Prepared | Pong | ScriptMessage
