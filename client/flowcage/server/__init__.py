"""A JSON API that mirrors `Runs`, and a page on which to see and steer runs, as one ASGI app."""

from flowcage.seam.errors import needs_extra

with needs_extra("server", "the web server"):
    from flowcage.server.app import create_app

__all__ = ["create_app"]
