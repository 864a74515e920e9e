"""`flowcage.toml`, and the engine that it describes. docs/cli.md is the manual."""

from flowcage.config.config import Config
from flowcage.config.loading import load_config

__all__ = ["Config", "load_config"]
