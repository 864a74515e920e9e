"""A provider that calls no model, and the sampler that makes up its replies."""

from flowcage.providers.dry_run.provider import DryRunProvider

__all__ = ["DryRunProvider"]
