"""From a model spec to the address, API and key that reach it."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from flowcage.providers.model.keys import read_key
from flowcage.providers.model.settings import Settings
from flowcage.seam.errors import misconfigured

Api = Literal["chat", "responses", "messages"]


@dataclass(frozen=True)
class _Vendor:
    name: str
    url: str
    api: Api
    api_elsewhere: Api


_PREFIXES = {
    "anthropic": _Vendor("anthropic", "https://api.anthropic.com", "messages", "messages"),
    "deepseek": _Vendor("deepseek", "https://api.deepseek.com", "chat", "chat"),
    # OpenAI's reasoning models take tools only through Responses, which few compatible servers offer.
    "openai": _Vendor("openai", "https://api.openai.com/v1", "responses", "chat"),
    "openai-chat": _Vendor("openai", "https://api.openai.com/v1", "chat", "chat"),
    "openai-responses": _Vendor("openai", "https://api.openai.com/v1", "responses", "responses"),
}


@dataclass(frozen=True)
class Endpoint:
    vendor: str
    name: str
    api: Api
    url: str
    at_vendor: bool
    """False for a proxy or a compatible server, about whose models nothing can be assumed."""
    key_variable: str | None
    key: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"the model {self.name} at {self.url}"


def find_endpoint(spec: str, settings: Settings) -> Endpoint:
    """`base_url` and `api_key_env` belong to the default model's vendor; other vendors keep their own."""
    home, _ = _split(settings.model, _PREFIXES["openai"] if settings.base_url else None)
    vendor, name = _split(spec, home, any_colon=settings.base_url is not None)
    at_home = vendor.name == home.name
    key_variable = settings.api_key_env if at_home else None
    if at_home and settings.base_url is not None:
        url = _checked_url(settings.base_url, "base_url")
    else:
        url_variable = f"{vendor.name.upper()}_BASE_URL"
        url = _checked_url(os.environ.get(url_variable) or vendor.url, url_variable)
        if key_variable is None:
            key_variable = f"{vendor.name.upper()}_API_KEY"
    at_vendor = urlsplit(url).hostname == urlsplit(vendor.url).hostname
    return Endpoint(
        vendor=vendor.name,
        name=name,
        api=vendor.api if at_vendor else vendor.api_elsewhere,
        # Anthropic's client adds the version itself.
        url=url.removesuffix("/v1") if vendor.api == "messages" else url,
        at_vendor=at_vendor,
        key_variable=key_variable,
        key=None if key_variable is None else read_key(key_variable, spec),
    )


def vendor_of(spec: str) -> str | None:
    """None for a bare name, which belongs to the default model's vendor."""
    prefix, colon, _ = spec.partition(":")
    return _PREFIXES[prefix].name if colon and prefix in _PREFIXES else None


def _split(spec: str, implied: _Vendor | None, *, any_colon: bool = True) -> tuple[_Vendor, str]:
    """With `any_colon`, an unknown prefix is part of the name, as in a local server's `qwen3:8b`."""
    prefix, colon, name = spec.partition(":")
    if colon and prefix in _PREFIXES:
        vendor = _PREFIXES[prefix]
    elif implied and (any_colon or not colon):
        vendor, name = implied, spec
    else:
        raise misconfigured(
            f"{spec!r} names no known vendor: write VENDOR:NAME with one of {', '.join(_PREFIXES)}, "
            "or set base_url to an OpenAI-compatible server"
        )
    if not re.fullmatch(r"[^\s*]+", name):
        raise misconfigured(f"{spec!r} does not name one model: give its exact name, with no space or wildcard")
    return vendor, name


def _checked_url(url: str, setting: str) -> str:
    """The messages never repeat the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", url):
        raise misconfigured(f"{setting} must be an HTTP URL, such as http://127.0.0.1:8080/v1")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise misconfigured(f"{setting} cannot hold a password or a query: name the key's variable in api_key_env")
    return url.rstrip("/")
