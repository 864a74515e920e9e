"""Helpers for testing code that runs workflows. See docs/testing.md."""

from typing import TYPE_CHECKING, Any

from flowcage.seam.errors import needs_extra
from flowcage.testing.model_server import ModelServer
from flowcage.testing.provider import ScriptedProvider
from flowcage.testing.recorder import EventRecorder

if TYPE_CHECKING:
    from flowcage.testing.container import RunnerContainer

__all__ = ["EventRecorder", "ModelServer", "RunnerContainer", "ScriptedProvider"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "RunnerContainer":
            raise AttributeError(f"module 'flowcage.testing' has no attribute {name!r}")
        with needs_extra("testing", "RunnerContainer"):
            from flowcage.testing.container import RunnerContainer
        return RunnerContainer
