"""Reading and steering stored runs. Front ends reach the store only through this package."""

from flowcage.store.run_store import is_url, refuse_a_switch

__all__ = ["is_url", "refuse_a_switch"]
