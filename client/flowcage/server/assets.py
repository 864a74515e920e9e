"""The page's files. They are the same for everybody and hold nothing of any run, so they need no token."""

from functools import cache, partial
from importlib.resources import files

from fastapi import APIRouter, Request, Response

_STATIC = files("flowcage.server") / "static"
_FILES = {
    "/": (_STATIC / "index.html", "text/html"),
    "/report.css": (files("flowcage.report") / "style.css", "text/css"),
    "/page.css": (_STATIC / "page.css", "text/css"),
    "/icon.svg": (_STATIC / "icon.svg", "image/svg+xml"),
    **{f"/{name}.js": (_STATIC / f"{name}.js", "text/javascript") for name in ("page", "tree", "answers")},
}
PUBLIC = frozenset({*_FILES, "/openapi.json"})
router = APIRouter()


@cache
def _content(path: str) -> bytes:
    return _FILES[path][0].read_bytes()


async def _serve(path: str, request: Request) -> Response:
    return Response(_content(path), media_type=_FILES[path][1])


for _path in _FILES:
    router.add_route(_path, partial(_serve, _path), include_in_schema=False)
