"""The one configuration of the validator: no outside `$ref`, and patterns that run in linear time.

Run as a program, it checks the `[schema, value, patterns]` on its stdin. It imports nothing of flowcage, to start fast.
"""

import json
import sys
from itertools import islice
from typing import Any

import jsonschema_rs

_PATTERN_MEMORY = 8 << 20
_MOST_VIOLATIONS = 100
_WORKER_MEMORY = 160 << 20
WORKER_SECONDS = 10

Violation = tuple[list[str | int], str]


def compile_schema(schema: dict[str, Any], patterns: int) -> jsonschema_rs.Validator:
    share = _PATTERN_MEMORY // max(1, patterns)
    return jsonschema_rs.validator_for(
        schema,
        offline=True,
        validate_formats=True,
        pattern_options=jsonschema_rs.RegexOptions(size_limit=share, dfa_size_limit=share),
    )


def find_violations(schema: dict[str, Any], value: Any, patterns: int) -> list[Violation]:
    validator = compile_schema(schema, patterns)
    if validator.is_valid(value):
        return []
    errors = islice(validator.iter_errors(value), _MOST_VIOLATIONS)
    return [(error.instance_path, _shorten(error.message)) for error in errors]


def _shorten(message: str) -> str:
    # The offending value comes first and the rule last.
    return message if len(message) <= 400 else f"{message[:150]} … {message[-240:]}"


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (WORKER_SECONDS, WORKER_SECONDS))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_WORKER_MEMORY, _WORKER_MEMORY))
    json.dump(find_violations(*json.load(sys.stdin)), sys.stdout)
