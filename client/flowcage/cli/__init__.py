"""The `flowcage` command."""

from flowcage.cli.app import main

__all__ = ["main"]
