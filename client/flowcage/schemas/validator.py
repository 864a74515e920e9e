"""The one configuration of the validator: no outside `$ref`, and patterns that run in linear time.

Run as a program, it checks the `[schema, value, patterns]` on its stdin. It imports nothing of flowcage, to start fast.
"""

import json
import re
import sys
from itertools import islice
from typing import Any

import jsonschema_rs

_PATTERN_MEMORY = 8 << 20
_MOST_VIOLATIONS = 100
_WORKER_MEMORY = 160 << 20
WORKER_SECONDS = 10
_SURROGATE = re.compile("[\ud800-\udfff]")

Violation = tuple[list[str | int], str]


def compile_schema(schema: dict[str, Any], patterns: int) -> jsonschema_rs.Validator:
    share = _PATTERN_MEMORY // max(1, patterns)
    return jsonschema_rs.validator_for(
        schema,
        offline=True,
        validate_formats=True,
        pattern_options=jsonschema_rs.RegexOptions(size_limit=share, dfa_size_limit=share),
    )


def pattern_fits(pattern: str, size: int) -> bool:
    """Whether the pattern's automaton takes at most `size` bytes."""
    try:
        jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions(size_limit=size))
    except jsonschema_rs.ValidationError:
        return False
    return True


def is_valid(schema: dict[str, Any], value: Any, patterns: int) -> bool:
    return compile_schema(schema, patterns).is_valid(_well_formed(value))


def find_violations(schema: dict[str, Any], value: Any, patterns: int) -> list[Violation]:
    validator, value = compile_schema(schema, patterns), _well_formed(value)
    if validator.is_valid(value):
        return []
    errors = islice(validator.iter_errors(value), _MOST_VIOLATIONS)
    return [(error.instance_path, _shorten(error.message)) for error in errors]


def _well_formed(value: Any) -> Any:
    """Replace lone surrogates with U+FFFD, since the validator accepts only UTF-8."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    return [_well_formed(item) for item in value] if isinstance(value, list | tuple) else value


def _shorten(message: str) -> str:
    # The offending value comes first and the rule last.
    return message if len(message) <= 400 else f"{message[:150]} … {message[-240:]}"


if __name__ == "__main__":
    import os
    import resource
    import signal

    # Out of memory, the validator can deadlock while it prints a backtrace, and then uses no CPU.
    os.environ["RUST_BACKTRACE"] = "0"
    signal.alarm(6 * WORKER_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (WORKER_SECONDS, WORKER_SECONDS))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_WORKER_MEMORY, _WORKER_MEMORY))
    json.dump(find_violations(*json.load(sys.stdin)), sys.stdout)
