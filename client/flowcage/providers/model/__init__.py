"""Children that are language models. Importing this needs no extra; constructing a provider needs `models`."""

from flowcage.providers.model.provider import ModelProvider
from flowcage.providers.model.settings import McpServer

__all__ = ["McpServer", "ModelProvider"]
