"""From a model spec to the vendor, address and key that reach it."""

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from flowcage.models.settings import CatalogSettings, ModelSpec
from flowcage.seam.errors import misconfigured
from flowcage.seam.keys import checked_key, read_key

if TYPE_CHECKING:
    from pydantic_ai.models import Model

# The vendors that the `models` extra is for. `NAME_BASE_URL` moves one, with its key.
HOME_URLS = {
    "anthropic": "https://api.anthropic.com",
    "deepseek": "https://api.deepseek.com",
    "openai": "https://api.openai.com/v1",
}
# Ollama's `mistral:7b` is a model's name, though it begins like a spec.
_OLLAMA_TAG = re.compile(r"mistral:(latest|instruct|text|v\d|\d+b)\b")


@dataclass(frozen=True, kw_only=True, eq=False)
class Endpoint:
    """A model's name, and the address and key that reach it."""

    vendor: str
    name: str
    is_home: bool
    """Whether it is of the default model's vendor, to which `base_url`, the key and the extras apply."""
    prefix: str = ""
    """pydantic-ai's name for the vendor, which may also name an API, as in `openai-chat`."""
    url: str | None = None
    """None leaves it to pydantic-ai."""
    key: str | None = field(default=None, repr=False)
    key_source: str | None = None
    """The variable or setting that holds the key."""
    sends_no_key: bool = False
    is_vendor_implied: bool = False
    """Whether the host named no vendor, and only gave a compatible server's address."""
    model: "Model[Any] | None" = field(default=None, repr=False)
    """The host's own object, if it gave one."""

    @property
    def is_elsewhere(self) -> bool:
        """Whether it is at a proxy or a compatible server, about whose models little can be assumed."""
        return self.url is not None and urlsplit(self.url).hostname != urlsplit(HOME_URLS.get(self.vendor, "")).hostname


def find_endpoint(spec: ModelSpec, settings: CatalogSettings) -> Endpoint:
    """Resolves `spec`. `base_url` and the key apply to the default model's vendor; other vendors keep their own."""
    if not isinstance(spec, str):
        return _of_object(spec, settings)
    home = None
    if isinstance(settings.model, str):
        home, _ = _split(settings.model, "openai" if settings.base_url else None)
    if _is_the_servers_name(spec, settings):
        spec = f"openai:{spec}"
    prefix, name = _split(spec, home, any_colon=settings.base_url is not None)
    vendor = _vendor(prefix)
    is_home = home is not None and vendor == _vendor(home)

    url, has_base_url = None, is_home and settings.base_url is not None
    if has_base_url:
        url = _checked_url(settings.base_url or "", "base_url")
    elif vendor in HOME_URLS:
        variable = f"{vendor.upper()}_BASE_URL"
        url = _checked_url(os.environ.get(variable) or HOME_URLS[vendor], variable)
    # Hugging Face's library sends the key to a name that is a URL, and others put the name in a URL's path.
    if url is None and ("://" in name or ".." in name.split("/")):
        raise misconfigured(f"{spec!r} is an address, not a model's name: give a server's address as base_url")
    if url and vendor == "anthropic":
        # Its client adds the version itself.
        url = url.removesuffix("/v1")

    key, source = None, settings.api_key_env if is_home else None
    if is_home and settings.api_key is not None:
        key, source = checked_key(settings.api_key, "api_key"), "api_key"
    else:
        if source is None and not has_base_url:
            source = _usual_key_variable(prefix)
        if source is not None:
            key = read_key(source, spec)
    return Endpoint(
        vendor=vendor,
        name=name,
        is_home=is_home,
        prefix=prefix,
        url=url,
        key=key,
        key_source=source,
        sends_no_key=has_base_url and key is None,
        is_vendor_implied=has_base_url and vendor_of(str(settings.model)) is None,
    )


def vendor_of(spec: str) -> str | None:
    """The vendor that `spec` names, or `None` for a bare name, which belongs to the default model's vendor."""
    prefix, colon, _ = spec.partition(":")
    return _vendor(prefix) if colon and not _OLLAMA_TAG.match(spec) and _is_known(prefix) else None


def _is_the_servers_name(spec: str, settings: CatalogSettings) -> bool:
    """Whether a spec such as `groq:x` is a model's name on the default server.

    It is if the default has a bare name too. Prompts that are meant for a gateway must not go straight to a vendor.
    """
    has_bare_default = isinstance(settings.model, str) and vendor_of(settings.model) is None
    return has_bare_default and vendor_of(spec) not in (None, *HOME_URLS)


def provider_class(prefix: str) -> Any:
    from pydantic_ai.providers import infer_provider_class

    try:
        return infer_provider_class(prefix)
    except ImportError as error:
        if _vendor(prefix) in HOME_URLS:
            raise error.__cause__ or error from None
        raise misconfigured(
            f"{prefix} models need their vendor's library. {error}. "
            f"If {prefix}:NAME is what a server at base_url calls the model, write openai:{prefix}:NAME"
        ) from None


def _of_object(model: object, settings: CatalogSettings) -> Endpoint:
    from pydantic_ai.models import Model

    if not isinstance(model, Model):
        raise misconfigured(f"a model must be a spec, such as 'openai:NAME', or a pydantic-ai Model, not {type(model)}")
    is_home = model is settings.model
    if is_home and (settings.base_url, settings.api_key, settings.api_key_env) != (None, None, None):
        raise misconfigured("a Model object has its own address and key: leave out base_url, api_key and api_key_env")
    return Endpoint(vendor=model.system, name=model.model_name, is_home=is_home, model=model)


def _vendor(prefix: str) -> str:
    return prefix.removesuffix("-chat").removesuffix("-responses")


def _is_known(prefix: str) -> bool:
    if prefix in (*HOME_URLS, "openai-chat", "openai-responses"):
        return True
    try:
        from pydantic_ai.providers import infer_provider_class

        infer_provider_class(prefix)
    except ImportError:
        return True
    except (ValueError, RuntimeError):
        return False
    return True


def _usual_key_variable(prefix: str) -> str | None:
    """The variable for a vendor's key. `None` if it needs none, or its library finds its own, as Azure's does."""
    variables: tuple[str, ...] = () if prefix.startswith("gateway/") else provider_class(prefix).credential_env_vars
    return max(variables, key=lambda variable: bool(os.environ.get(variable)), default=None)


def _split(spec: str, implied: str | None, *, any_colon: bool = True) -> tuple[str, str]:
    """Splits a spec into prefix and name. With `any_colon`, an unknown prefix is part of the name: `qwen3:8b`."""
    prefix, colon, name = spec.partition(":")
    if vendor_of(spec) is None:
        if implied is None or (colon and not any_colon and implied != "ollama"):
            raise misconfigured(
                f"{spec!r} names no known vendor: write VENDOR:NAME with {', '.join(HOME_URLS)} or another of "
                "pydantic-ai's providers, or set base_url to an OpenAI-compatible server"
            )
        prefix, name = implied, spec
    if not re.fullmatch(r"[^\s*]+", name):
        raise misconfigured(f"{spec!r} does not name one model: give its exact name, with no space or wildcard")
    return prefix, name


def _checked_url(url: str, setting: str) -> str:
    """Checks a base URL. The errors never repeat it, since it may hold a password."""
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
