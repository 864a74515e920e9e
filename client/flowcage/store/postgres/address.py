"""Reading a store's URL. No message here quotes it, since any part of a mistyped one may be the password."""

import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from flowcage.seam.errors import WorkflowError, invalid

_URL = re.compile(r"(postgres(?:ql)?://)(?:([^:@/?]*)(?::([^@/?]*))?@)?([^@?=]*)(?:\?([^@]*))?")
_OURS = ("schema", "pool_size")
_SECRET = re.compile("password|secret|_key$")
# So that a cut cable is noticed within seconds. The URL may say otherwise.
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}


@dataclass(frozen=True)
class Address:
    name: str
    """The URL without its secrets."""
    schema: str
    pool_size: int
    settings: dict[str, Any] = field(repr=False)
    """For the driver."""

    @classmethod
    def read(cls, url: str) -> Self:
        found = _URL.fullmatch(url)
        if found is None or "\0" in unquote(url):
            raise _malformed()
        scheme, user, _, place, query = found.groups("")
        options = [(unquote(option.partition("=")[0]), option) for option in query.split("&") if option]
        ours = {name: unquote(option.partition("=")[2]) for name, option in options if name in _OURS}
        for_the_driver = "&".join(option for name, option in options if name not in _OURS)
        try:
            settings = conninfo_to_dict(f"{url.partition('?')[0]}?{for_the_driver}")
        except (psycopg.Error, UnicodeError):
            raise _malformed() from None
        if not re.fullmatch("[0-9,]*", str(settings.get("port", ""))):
            raise _malformed()
        schema, pool_size = ours.get("schema", "flowcage"), ours.get("pool_size", "4")
        if not re.fullmatch("(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
            raise invalid("the store's schema must be up to 63 of a-z, 0-9 and _, and not begin with a digit or pg_")
        if not re.fullmatch("[1-9][0-9]{0,2}", pool_size):
            raise invalid("the store's pool_size must be a whole number from 1 to 999")
        shown = "&".join(option for name, option in options if not _SECRET.search(name))
        name = f"{scheme}{user and f'{user}@'}{place}{shown and f'?{shown}'}"
        return cls(name, schema, int(pool_size), _DEFAULTS | settings | {"client_encoding": "utf8"})


def _malformed() -> WorkflowError:
    return invalid(
        "the store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, or has an "
        "option that is neither libpq's nor schema or pool_size. In a name or a password, write @ as %40, / as %2F, "
        "? as %3F and % as %25"
    )
