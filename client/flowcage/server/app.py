"""Putting the app together."""

from collections.abc import Collection
from importlib.metadata import version

from fastapi import FastAPI

from flowcage.engine.engine import Engine
from flowcage.listening import check_token
from flowcage.runs.client import Runs, StoreLike
from flowcage.seam.errors import invalid
from flowcage.seam.spending import check_dollars
from flowcage.server import api, assets, replies
from flowcage.server.guard import FindScope, Guard, host_names
from flowcage.server.pages import routes
from flowcage.server.service import Service


def create_app(
    source: Engine | StoreLike,
    *,
    token: str | None = None,
    scope: FindScope | None = None,
    hosts: Collection[str] = (),
    max_cost: float | None = None,
    submit: bool = True,
    show_host_details: bool = False,
) -> FastAPI:
    """Build an ASGI app for the runs of an engine or a store. It starts no worker, and needs no lifespan.

    A request must bear `token`, and `scope` must give a name for it; at least one of the two is required. With
    `scope` it then sees that scope's runs alone, and without `show_host_details` no text that may describe the host.
    `hosts` are the names, besides loopback, by which it is reached. `max_cost` is the highest ceiling that a run
    gets here. Without `submit`, no run is submitted or resumed.
    """
    if token is None and scope is None:
        raise invalid("anybody could read and start runs: give token=, or scope=, a function from a request to a name")
    if token is not None:
        check_token(token, "token")
    if scope is not None and not callable(scope):
        raise invalid(f"scope must be a function from a request to a name, not {type(scope).__name__}")
    check_dollars(max_cost)
    engine = source if isinstance(source, Engine) else None
    runs = source.runs() if isinstance(source, Engine) else Runs(source)
    app = FastAPI(
        title="flowcage",
        version=version("flowcage"),
        # FastAPI's two documentation pages would load code from other sites.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=replies.HANDLERS,
        generate_unique_id_function=lambda route: route.name,
    )
    service = app.state.service = Service(
        runs, engine, max_cost, submit, redacts=scope is not None and not show_host_details
    )
    app.add_middleware(
        Guard, token=token, find_scope=scope, hosts=host_names(hosts), public=assets.PUBLIC, bounds=service.bounds
    )
    for router in (assets.router, routes.router, api.short_routes, api.long_routes, api.answer_routes):
        app.include_router(router)
    return app
