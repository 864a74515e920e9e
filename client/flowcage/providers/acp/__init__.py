"""A coding agent that speaks the Agent Client Protocol, as the child."""

from flowcage.providers.acp.provider import AcpProvider

__all__ = ["AcpProvider"]
