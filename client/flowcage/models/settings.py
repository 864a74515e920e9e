"""The settings that say which models there are, how each is reached, and what it costs."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError

from flowcage.seam.errors import WorkflowError, misconfigured
from flowcage.seam.model import Frozen
from flowcage.seam.text import faults_text

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    ModelSpec = str | Model[Any]
else:
    # `find_endpoint` checks it, since importing pydantic-ai needs the extra.
    ModelSpec = Any


_Dollars = Annotated[float, Field(ge=0, le=1e9, strict=True)]


class Price(Frozen):
    """In US dollars for a million tokens. Cached tokens cost as much as other input, unless it says otherwise."""

    input: _Dollars
    output: _Dollars
    cache_read: _Dollars | None = None
    cache_write: _Dollars | None = None


def _sendable(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not (re.fullmatch(r"[A-Za-z0-9_-]+", name) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value)):
            raise ValueError("a header needs a plain name, and a value of printable ASCII with no space at its ends")
    return headers


# So that a set or a generator will do too.
AS_TUPLE = BeforeValidator(lambda items: tuple(items) if isinstance(items, Set | Iterator | ValuesView) else items)
Count = Annotated[int, Field(ge=1, strict=True)]
_Seconds = Annotated[float, Field(gt=0, le=86_400, strict=True)]


@dataclass(frozen=True, repr=False)
class CatalogSettings:
    model: ModelSpec
    """The default: `VENDOR:NAME`, a pydantic-ai `Model`, or with `base_url` a bare name."""
    _: KW_ONLY
    base_url: str | None = None
    """Where the default model's vendor is served. It is sent no key unless `api_key_env` or `api_key` gives one."""
    api_key_env: str | None = None
    """The environment variable with that vendor's key, in place of its usual one."""
    api_key: str | None = None
    extra_headers: Annotated[Mapping[str, str], AfterValidator(_sendable)] | None = None
    """Added to each request to the default model's vendor, as `extra_body` is."""
    extra_body: Mapping[str, JsonValue] | None = None
    aliases: Mapping[str, ModelSpec] | None = None
    """Names that a script may give as `model`, each with the model that it stands for."""
    allow: Annotated[Sequence[str], AS_TUPLE] = ()
    """Further specs that a script may ask for."""
    allow_fields: Annotated[Sequence[str], AS_TUPLE] = ()
    """Fields that the gateway forwards in an agent's request, besides those that it knows to be harmless."""
    max_retries: Annotated[int, Field(ge=0, strict=True)] = 8
    """How often one request is repeated after a rate limit or an outage."""
    max_tokens: Count | None = None
    """The most output tokens in one reply. By default the server decides."""
    temperature: Annotated[float, Field(ge=0, le=2, strict=True)] | None = None
    context_window: Count | None = None
    """In tokens, for the models of the default's vendor. By default, what pydantic-ai knows of each."""
    max_silence_seconds: _Seconds = 600
    """The longest wait for the next piece of a reply."""
    max_request_seconds: _Seconds = 3600
    prices: Mapping[str, Mapping[str, Any]] | None = None
    """For each model's name, `input`, `output` and perhaps `cache_read` and `cache_write`: US dollars for a million
    tokens. They come before those of genai-prices."""
    max_concurrent_requests: Count | None = None
    """For each model, over all runs, as is `max_tokens_per_minute`."""
    max_tokens_per_minute: Count | None = None
    """Input and output together."""

    def __post_init__(self) -> None:
        if self.api_key is not None and self.api_key_env is not None:
            raise misconfigured("give api_key or api_key_env, not both")

    def checked_prices(self) -> dict[str, Price]:
        try:
            return TypeAdapter(dict[str, Price]).validate_python(self.prices or {})
        except ValidationError as error:
            raise settings_error(error, "prices") from None


def settings_error(error: ValidationError, *within: str) -> WorkflowError:
    return misconfigured(f"model provider: {faults_text(error.errors(), *within)}")
