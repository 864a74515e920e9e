from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Protocol(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UNSPECIFIED: _ClassVar[Protocol]
    VERSION: _ClassVar[Protocol]
    FRAME_ITEMS: _ClassVar[Protocol]
    CLOCK_NUMBERS: _ClassVar[Protocol]
    LOG_OVERHEAD: _ClassVar[Protocol]
    NAME_LENGTH: _ClassVar[Protocol]
    ERROR_LENGTH: _ClassVar[Protocol]
    LONGEST_WAIT_DAYS: _ClassVar[Protocol]
    WAITS: _ClassVar[Protocol]
    SCHEMA_BYTES: _ClassVar[Protocol]
    FRAME_BYTES: _ClassVar[Protocol]
UNSPECIFIED: Protocol
VERSION: Protocol
FRAME_ITEMS: Protocol
CLOCK_NUMBERS: Protocol
LOG_OVERHEAD: Protocol
NAME_LENGTH: Protocol
ERROR_LENGTH: Protocol
LONGEST_WAIT_DAYS: Protocol
WAITS: Protocol
SCHEMA_BYTES: Protocol
FRAME_BYTES: Protocol

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HostFrame(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[HostItem]
    def __init__(self, items: _Optional[_Iterable[_Union[HostItem, _Mapping]]] = ...) -> None: ...

class HostItem(_message.Message):
    __slots__ = ("text", "part", "prepare", "go", "reply", "ping", "cancel", "rehearse", "offer")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    GO_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    REHEARSE_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    text: str
    part: Empty
    prepare: Prepare
    go: Go
    reply: Reply
    ping: Ping
    cancel: Empty
    rehearse: Empty
    offer: Reply
    def __init__(self, text: _Optional[str] = ..., part: _Optional[_Union[Empty, _Mapping]] = ..., prepare: _Optional[_Union[Prepare, _Mapping]] = ..., go: _Optional[_Union[Go, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., cancel: _Optional[_Union[Empty, _Mapping]] = ..., rehearse: _Optional[_Union[Empty, _Mapping]] = ..., offer: _Optional[_Union[Reply, _Mapping]] = ...) -> None: ...

class Prepare(_message.Message):
    __slots__ = ("filename", "refuse_header", "limits")
    FILENAME_FIELD_NUMBER: _ClassVar[int]
    REFUSE_HEADER_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    filename: str
    refuse_header: bool
    limits: RunnerLimits
    def __init__(self, filename: _Optional[str] = ..., refuse_header: bool = ..., limits: _Optional[_Union[RunnerLimits, _Mapping]] = ...) -> None: ...

class RunnerLimits(_message.Message):
    __slots__ = ("sync_timeout_ms", "max_items_per_call", "max_value_bytes", "max_json_values", "max_json_depth", "max_log_bytes", "memory_mb")
    SYNC_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_ITEMS_PER_CALL_FIELD_NUMBER: _ClassVar[int]
    MAX_VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_JSON_VALUES_FIELD_NUMBER: _ClassVar[int]
    MAX_JSON_DEPTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_MB_FIELD_NUMBER: _ClassVar[int]
    sync_timeout_ms: int
    max_items_per_call: int
    max_value_bytes: int
    max_json_values: int
    max_json_depth: int
    max_log_bytes: int
    memory_mb: int
    def __init__(self, sync_timeout_ms: _Optional[int] = ..., max_items_per_call: _Optional[int] = ..., max_value_bytes: _Optional[int] = ..., max_json_values: _Optional[int] = ..., max_json_depth: _Optional[int] = ..., max_log_bytes: _Optional[int] = ..., memory_mb: _Optional[int] = ...) -> None: ...

class Go(_message.Message):
    __slots__ = ("dialect", "max_total_agents", "budget", "seed", "turn")
    DIALECT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_AGENTS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    dialect: Dialect
    max_total_agents: int
    budget: float
    seed: str
    turn: Turn
    def __init__(self, dialect: _Optional[_Union[Dialect, _Mapping]] = ..., max_total_agents: _Optional[int] = ..., budget: _Optional[float] = ..., seed: _Optional[str] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ...) -> None: ...

class Dialect(_message.Message):
    __slots__ = ("options", "full_schemas", "lenient_values", "extra_globals")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    FULL_SCHEMAS_FIELD_NUMBER: _ClassVar[int]
    LENIENT_VALUES_FIELD_NUMBER: _ClassVar[int]
    EXTRA_GLOBALS_FIELD_NUMBER: _ClassVar[int]
    options: _containers.RepeatedScalarFieldContainer[str]
    full_schemas: bool
    lenient_values: bool
    extra_globals: bool
    def __init__(self, options: _Optional[_Iterable[str]] = ..., full_schemas: bool = ..., lenient_values: bool = ..., extra_globals: bool = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("key", "readings")
    KEY_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    key: str
    readings: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, key: _Optional[str] = ..., readings: _Optional[_Iterable[float]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "code", "refused", "spent", "turn", "limit")
    ID_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    id: int
    code: str
    refused: bool
    spent: float
    turn: Turn
    limit: str
    def __init__(self, id: _Optional[int] = ..., code: _Optional[str] = ..., refused: bool = ..., spent: _Optional[float] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ..., limit: _Optional[str] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ("nonce",)
    NONCE_FIELD_NUMBER: _ClassVar[int]
    nonce: int
    def __init__(self, nonce: _Optional[int] = ...) -> None: ...

class RunnerFrame(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[RunnerItem]
    def __init__(self, items: _Optional[_Iterable[_Union[RunnerItem, _Mapping]]] = ...) -> None: ...

class RunnerItem(_message.Message):
    __slots__ = ("text", "part", "prepared", "call", "sleep", "unsleep", "load", "phase", "log", "dropped", "clock", "pong", "completed", "failed", "surplus", "shell", "ask", "taken", "tool")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    UNSLEEP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    SURPLUS_FIELD_NUMBER: _ClassVar[int]
    SHELL_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    TOOL_FIELD_NUMBER: _ClassVar[int]
    text: str
    part: Empty
    prepared: Empty
    call: Call
    sleep: Sleep
    unsleep: Sleep
    load: Load
    phase: Empty
    log: Empty
    dropped: Dropped
    clock: Turn
    pong: Ping
    completed: Completed
    failed: Failed
    surplus: Empty
    shell: Shell
    ask: Ask
    taken: Taken
    tool: Tool
    def __init__(self, text: _Optional[str] = ..., part: _Optional[_Union[Empty, _Mapping]] = ..., prepared: _Optional[_Union[Empty, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., sleep: _Optional[_Union[Sleep, _Mapping]] = ..., unsleep: _Optional[_Union[Sleep, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., phase: _Optional[_Union[Empty, _Mapping]] = ..., log: _Optional[_Union[Empty, _Mapping]] = ..., dropped: _Optional[_Union[Dropped, _Mapping]] = ..., clock: _Optional[_Union[Turn, _Mapping]] = ..., pong: _Optional[_Union[Ping, _Mapping]] = ..., completed: _Optional[_Union[Completed, _Mapping]] = ..., failed: _Optional[_Union[Failed, _Mapping]] = ..., surplus: _Optional[_Union[Empty, _Mapping]] = ..., shell: _Optional[_Union[Shell, _Mapping]] = ..., ask: _Optional[_Union[Ask, _Mapping]] = ..., taken: _Optional[_Union[Taken, _Mapping]] = ..., tool: _Optional[_Union[Tool, _Mapping]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "label", "phase", "provider", "model", "schema", "effort", "agent_type", "isolation", "stall_ms", "disallowed_tools", "thread", "timeout_ms", "cwd")
    ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    AGENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    ISOLATION_FIELD_NUMBER: _ClassVar[int]
    STALL_MS_FIELD_NUMBER: _ClassVar[int]
    DISALLOWED_TOOLS_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    CWD_FIELD_NUMBER: _ClassVar[int]
    id: int
    label: str
    phase: str
    provider: str
    model: str
    schema: str
    effort: str
    agent_type: str
    isolation: str
    stall_ms: int
    disallowed_tools: str
    thread: str
    timeout_ms: int
    cwd: str
    def __init__(self, id: _Optional[int] = ..., label: _Optional[str] = ..., phase: _Optional[str] = ..., provider: _Optional[str] = ..., model: _Optional[str] = ..., schema: _Optional[str] = ..., effort: _Optional[str] = ..., agent_type: _Optional[str] = ..., isolation: _Optional[str] = ..., stall_ms: _Optional[int] = ..., disallowed_tools: _Optional[str] = ..., thread: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., cwd: _Optional[str] = ...) -> None: ...

class Tool(_message.Message):
    __slots__ = ("id", "name", "phase", "turn")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    phase: str
    turn: str
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., phase: _Optional[str] = ..., turn: _Optional[str] = ...) -> None: ...

class Shell(_message.Message):
    __slots__ = ("id", "cwd", "timeout_ms", "phase", "branch")
    ID_FIELD_NUMBER: _ClassVar[int]
    CWD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    BRANCH_FIELD_NUMBER: _ClassVar[int]
    id: int
    cwd: str
    timeout_ms: int
    phase: str
    branch: str
    def __init__(self, id: _Optional[int] = ..., cwd: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., phase: _Optional[str] = ..., branch: _Optional[str] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("id", "schema", "timeout_ms")
    ID_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    id: int
    schema: str
    timeout_ms: int
    def __init__(self, id: _Optional[int] = ..., schema: _Optional[str] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class Sleep(_message.Message):
    __slots__ = ("id", "ms")
    ID_FIELD_NUMBER: _ClassVar[int]
    MS_FIELD_NUMBER: _ClassVar[int]
    id: int
    ms: int
    def __init__(self, id: _Optional[int] = ..., ms: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("id", "by_path")
    ID_FIELD_NUMBER: _ClassVar[int]
    BY_PATH_FIELD_NUMBER: _ClassVar[int]
    id: int
    by_path: bool
    def __init__(self, id: _Optional[int] = ..., by_path: bool = ...) -> None: ...

class Taken(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class Dropped(_message.Message):
    __slots__ = ("in_pipeline", "index", "stage")
    IN_PIPELINE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    in_pipeline: bool
    index: int
    stage: int
    def __init__(self, in_pipeline: bool = ..., index: _Optional[int] = ..., stage: _Optional[int] = ...) -> None: ...

class Completed(_message.Message):
    __slots__ = ("nothing",)
    NOTHING_FIELD_NUMBER: _ClassVar[int]
    nothing: bool
    def __init__(self, nothing: bool = ...) -> None: ...

class Failed(_message.Message):
    __slots__ = ("code", "limit", "request")
    CODE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    code: str
    limit: str
    request: int
    def __init__(self, code: _Optional[str] = ..., limit: _Optional[str] = ..., request: _Optional[int] = ...) -> None: ...
