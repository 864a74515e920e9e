"""Other makers' coding agents as children."""

from flowcage.providers.coding.provider import CodingAgentProvider

__all__ = ["CodingAgentProvider"]
