"""Reading a request that another program wrote, and refusing whatever could cost more than its tokens.

The program is untrusted. So these are lists of what is allowed: a field, a tool or a block that a vendor adds later is
refused until somebody has found out what it costs.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flowcage.models.apis import CHAT, Api
from flowcage.models.receipts import PRICED_OPTIONS
from flowcage.seam.text import one_line

Json = dict[str, Any]

_IMAGES = ("image", "image_url", "input_image")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_HARMLESS_VALUES: Json = {"n": 1, "background": False, "modalities": ["text"]}
_HELD_BY_THE_VENDOR = {"previous_response_id", "conversation", "prompt", "container", "file_id", "file_url", "audio"}
_OWN_TOOLS = re.compile(r"function|custom|namespace|local_shell|apply_patch|(bash|text_editor|memory)_[0-9]{8}")
_BLOCKS = re.compile(
    r"message|agent_message|(input_|output_|summary_|reasoning_)?text|refusal|compaction|encrypted_content"
    r"|configuration_update|tool_(addition|removal)"
    r"|reasoning|(redacted_)?thinking|tool_(use|result|reference)|additional_tools|tool_search_(call|output)"
    r"|(function|custom_tool|local_shell|shell|apply_patch)_call(_output)?"
)
_NO_DOCUMENTS = "[A document cannot be sent here. Convert it to text or to images, and read those.]"


class Refusal(Exception):
    """The gateway's own answer to a request that it does not forward."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.reason = reason
        self.status = status


@dataclass
class Vetted:
    api: Api
    model: str
    fields: Json
    """All but the model, the conversation and the limit on output."""
    conversation: str | list[Any]
    limit: int | None
    size: int
    """In bytes, as it came."""
    images: list[tuple[int, int]] = field(default_factory=list)
    """For each, the place of its item in the conversation, and its length."""
    caches_for_an_hour: bool = False

    @property
    def items(self) -> list[Json]:
        written = self.conversation
        return [{"role": "user", "content": written}] if isinstance(written, str) else written

    @cached_property
    def tools(self) -> list[Json]:
        """Codex lists them inside the conversation for some models."""
        inside = (item for item in self.items[:2] if item.get("type") == "additional_tools")
        return [tool for holder in (self.fields, *inside) for tool in holder.get("tools") or ()]

    @property
    def is_streamed(self) -> bool:
        return self.fields.get("stream") is True

    def items_shared_with(self, earlier: "Vetted | None") -> int:
        """How many of the first items are the same in both."""
        if earlier is None or earlier.api is not self.api:
            return 0
        same = [*map(operator.eq, self.items, earlier.items), False]
        return same.index(False)


def vet(
    api: Api, body: object, size: int, earlier: Vetted | None, more_fields: Collection[str], warn: Callable[[str], None]
) -> Vetted:
    """Raises `Refusal`. `more_fields` are those that the host allows besides the known ones.

    A conversation grows at its end, so what it shares with an `earlier` request is not checked again.
    """
    if not isinstance(body, dict):
        raise Refusal("the request must be a JSON object")
    fields = {name: value for name, value in body.items() if value is not None}
    model, conversation = fields.pop("model", None), fields.pop(api.items, None)
    if not (isinstance(model, str) and isinstance(conversation, str | list)):
        raise Refusal(f"a request to {api.title} needs `model` and `{api.items}`")
    limits = [fields.pop(name) for name in _LIMITS if name in fields]
    if not all(type(limit) is int and limit > 0 for limit in limits):
        raise Refusal("the limit on output must be a positive whole number")
    for name in PRICED_OPTIONS:
        if fields.pop(name, "auto") not in ("auto", "default", "standard"):
            warn(f"an agent asked for another {name}, which was left out: only the host sets it, in extra_body")
    for name, value in fields.items():
        if not (name in api.fields or name in more_fields or _HARMLESS_VALUES.get(name) == value):
            raise _unknown_field(name)
    _check_fields(fields)
    request = Vetted(api, model, fields, conversation, min(limits, default=None), size)
    shared = request.items_shared_with(earlier)
    request.images = [image for image in earlier.images if image[0] < shared] if earlier else []
    parts = [(-1, fields.get(name)) for name in ("system", "instructions")]
    parts += [(place, [item]) for place, item in enumerate(request.items[shared:], shared)]
    request.caches_for_an_hour = any(map(_caches_for_an_hour, (fields, *fields.get("tools", ()))))
    for place, part in parts:
        for block in _blocks_in(part):
            _check_block(block)
            if block.get("type") == "tool_result":
                _leave_out_documents(block, warn)
            request.caches_for_an_hour |= _caches_for_an_hour(block)
            if block.get("type") in _IMAGES:
                if place < 0:
                    raise Refusal("an image belongs in a message")
                request.images.append((place, len(_image_data(block) or "")))
    return request


def _leave_out_documents(result: Json, warn: Callable[[str], None]) -> None:
    """To refuse the request would end the agent, since the result stays in its conversation."""
    content = result.get("content")
    for place, block in enumerate(content if isinstance(content, list) else ()):
        if _type_of(block) == "document":
            warn("a document that an agent's tool had read was left out of its request, since that cannot be priced")
            result["content"][place] = {"type": "text", "text": _NO_DOCUMENTS}


def _caches_for_an_hour(holder: Json) -> bool:
    return isinstance(holder.get("cache_control"), dict) and holder["cache_control"].get("ttl") == "1h"


def _unknown_field(name: str) -> Refusal:
    if name in _HELD_BY_THE_VENDOR:
        return _held(f"`{name}`")
    return Refusal(
        f"the field `{one_line(name, 80)}` may cost more than tokens, or reach the network. "
        "If it does neither, the host can list it in the model's allow_fields"
    )


def _held(what: str) -> Refusal:
    return Refusal(f"{what} is input that the vendor holds or fetches, which cannot be priced: send the content itself")


def _check_fields(fields: Json) -> None:
    if type(fields.get("stream", False)) is not bool or not isinstance(fields.get("stream_options", {}), dict):
        raise Refusal("`stream` must be true or false, and `stream_options` an object")
    _check_tools(fields.get("tools"))
    _check_options(fields)
    match fields.get("context_management", {"edits": []}):
        case {"edits": list(edits)} if all(_type_of(edit).startswith("clear_") for edit in edits):
            pass
        case _:
            raise Refusal("`context_management` may only clear: the vendor's own compaction cannot be priced")


def _check_options(holder: Json) -> None:
    match holder:
        case {"reasoning": dict(how)} if how.get("mode") not in (None, "standard") or how.get("experimental"):
            raise Refusal("that mode of `reasoning` is not bounded by the limit on output")
        case {"prompt_cache_options": {"ttl": str(ttl)}} if ttl != "30m":
            raise Refusal("a longer `ttl` in `prompt_cache_options` cannot be priced")


def _type_of(value: object) -> str:
    if not isinstance(value, dict) or not isinstance(value.get("type") or "", str):
        raise Refusal("each message, block and tool must be an object, and its `type` a string")
    return value.get("type") or ""


def _check_tools(tools: object) -> None:
    if not isinstance(tools, list | None):
        raise Refusal("`tools` must be a list")
    for tool in tools or ():
        kind = _type_of(tool)
        match tool:
            case {"type": "tool_search", "execution": "client"} | {"type": "shell", "environment": {"type": "local"}}:
                pass
            case _ if _OWN_TOOLS.fullmatch(kind) or (not kind and "input_schema" in tool):
                _check_tools(tool.get("tools"))
            case _:
                raise Refusal(
                    f"the tool `{one_line(kind, 80)}` runs at the vendor, outside the workspace and its ceiling: "
                    "turn it off in the agent's settings"
                )


def _blocks_in(blocks: object) -> Iterator[Any]:
    """Messages or blocks, each followed by those inside it."""
    if isinstance(blocks, dict):
        raise Refusal("content must be text or a list")
    for block in blocks if isinstance(blocks, list) else ():
        _type_of(block)
        yield block
        for inner in (block.get("content"), block.get("output")):
            if inner and not isinstance(inner, str):
                yield from _blocks_in(inner)


def _check_block(block: Any) -> None:
    kind = _type_of(block)
    for name in _HELD_BY_THE_VENDOR.intersection(block):
        if block[name]:
            raise _held(f"`{name}`")
    if kind in _IMAGES:
        if _image_data(block) is None:
            raise _held("an image that is given by its address")
        return
    if kind == "item_reference" or (not kind and "id" in block and not block.get("content")):
        raise _held("an item that is given by its id")
    if kind and not _BLOCKS.fullmatch(kind):
        raise Refusal(f"a block of the type `{one_line(kind, 80)}` cannot be priced: send text or an image")
    if kind == "reasoning" and not block.get("encrypted_content"):
        if not (block.get("content") or block.get("summary")):
            raise _held("reasoning without its `encrypted_content`")
        # With it, the vendor would read the whole reasoning from its own store.
        block.pop("id", None)
    if kind in ("tool_addition", "tool_removal") and _type_of(block.get("tool")) != "tool_reference":
        raise Refusal("a tool that is added in a message must be one of the request's own `tools`")
    _check_tools(block.get("tools"))
    _check_options(block)


def _image_data(block: Json) -> str | None:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return data
        case {"image_url": str(url) | {"url": str(url)}} if url.startswith("data:image/") and "source" not in block:
            return url
    return None


def tool_names(tools: Iterable[Json]) -> set[str]:
    named = (tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools)
    return {str(tool.get("name") or tool.get("type")) for tool in named}


def asks_for_reasoning(request: Vetted) -> bool:
    return any(request.fields.get(name) for name in ("reasoning", "reasoning_effort", "thinking"))


def asks_for_usage(request: Vetted) -> bool:
    """Only a stream of chat completions leaves its usage out unless it is asked."""
    is_optional = request.api is CHAT and request.is_streamed
    return not is_optional or request.fields.get("stream_options", {}).get("include_usage") is True
