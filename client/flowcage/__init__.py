"""Run untrusted, model-written JavaScript agent workflows in a locked Deno container."""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# The public names are listed in `__init__.pyi`. Each is imported on first use, so that `flowcage --help` and an unused
# extra cost nothing.
_MODULE_OF = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for alias in statement.names
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'flowcage' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
