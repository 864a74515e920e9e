"""The arguments of `DockerSandbox` and `ProcessSandbox`, which are also the keys of their tables in flowcage.toml.

They have a file of their own so that reading flowcage.toml imports neither sandbox.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, SkipValidation, StrictBool

from flowcage.sandbox.base import DEFAULT_WARM

_Name = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class _SandboxSettings:
    warm: SkipValidation[int] = DEFAULT_WARM
    """How many sandboxes to start ahead of need. `Sandbox` validates it."""


@dataclass(frozen=True, kw_only=True)
class DockerSettings(_SandboxSettings):
    image: _Name | None = None
    runtime: _Name | None = None
    daemon_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] = 30


@dataclass(frozen=True, kw_only=True)
class ProcessSettings(_SandboxSettings):
    bubblewrap: StrictBool | None = None
