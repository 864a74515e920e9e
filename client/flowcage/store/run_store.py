"""The store as users name it."""

import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from flowcage.seam.clock import Clock
from flowcage.seam.errors import misconfigured, needs_extra
from flowcage.seam.spec import Launch
from flowcage.store.sqlite.database import Sqlite
from flowcage.store.store import Store

# With quotes or a prefix such as jdbc:, with a slash lost to `Path`, or as libpq's keywords.
_URL_LIKE = re.compile(
    r"""[\s"']*(([a-z][\w+.-]*:)+//|postgres(ql)?:/|(host|port|user|dbname|password)=\S*\s+\w+=)""", re.IGNORECASE
)

_SWITCHES = ("false", "true", "no", "yes", "off", "on", "none", "null", "0")


class RunStore(Store):
    """The store at `path`, which names a file or is a `postgresql://` URL.

    `origin` is stored with each run that is started or resumed through this object. With a `scope` in it, the object
    knows only the runs of that scope, and only by their whole ids.
    """

    path: Path | None = None
    """`None` in PostgreSQL."""

    def __init__(
        self,
        path: str | PathLike[str],
        origin: Mapping[str, Any] | None = None,
        *,
        scope: str | None = None,
        launch: Launch | None = None,
        clock: Clock | None = None,
    ) -> None:
        origin = dict(origin or {}) | ({"scope": scope} if scope else {})
        if launch is not None:
            origin |= {"directory": launch.directory} | ({"flags": launch.settings} if launch.launcher == "cli" else {})
        refuse_a_switch(path)
        if is_url(path):
            with needs_extra("postgres", "a store in PostgreSQL"):
                from flowcage.store.postgres.database import Postgres
            super().__init__(Postgres(os.fspath(path)), origin)
        else:
            given = Path(os.path.expanduser(path)).resolve()
            self.path = given / "runs.db" if given.is_dir() else given
            super().__init__(Sqlite(self.path), origin)

    @property
    def name(self) -> str:
        """Its path, or its URL without the password."""
        return self.database.name


def refuse_a_switch(store: str | PathLike[str]) -> None:
    """Whoever writes `store = "false"` wants no store, and not a file of that name."""
    if isinstance(store, str) and store.strip().lower() in _SWITCHES:
        raise misconfigured(
            f"the store {store!r} reads like a switch. For no store, write store = false with no quotes, or give "
            f"--no-store; for a file of that name, write ./{store.strip()}"
        )


def is_url(store: str | PathLike[str]) -> bool:
    """Also a mistyped one, which must not become the name of a file."""
    return _URL_LIKE.match(os.fspath(store)) is not None
