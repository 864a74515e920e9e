"""A child's turns, and as much of them as fits in the model's context."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart

from flowcage.models import responses

# The share of the window to fill. The rest is for the reply, the tools' definitions and the error of the estimate.
_USABLE = 0.75
# Cutting deep, and so seldom, keeps the vendor's cache of the prompt useful.
_KEPT_BY_A_CUT = 0.6
_USUAL_BYTES_PER_TOKEN = 3.0
_STUB_BYTES = 300
_NOTICE = "\n[The rest of this result was left out to fit your context. If you need it, ask for a smaller part.]"
# A text has at least about as many tokens as it has these pieces, with any tokenizer.
_PIECE = re.compile(r"[A-Za-z]+|[0-9]+|[^\x00-\x7f]{1,8}")
_SMALLEST_WINDOW = 256
_OLLAMA_WINDOW = 4096

_Place = tuple[int, int]


class Conversation:
    """Keeps every turn, and shortens tool results in what is sent once they no longer fit."""

    def __init__(self, window: int | None) -> None:
        self.turns: list[ModelMessage] = []
        """Never shortened: only the copy that `messages` gives is."""
        self._window = window
        self._bytes_per_token = _USUAL_BYTES_PER_TOKEN
        self._room_found = float("inf")
        self._shortened: dict[_Place, str] = {}

    def messages(self) -> list[ModelMessage]:
        """What to send next."""
        room = min(self._room_found, (self._window or float("inf")) * _USABLE * self._bytes_per_token)
        if self._size() > room:
            self._shorten(room * _KEPT_BY_A_CUT)
        return [self._shown(index, turn) for index, turn in enumerate(self.turns)]

    def add_reply(self, response: ModelResponse) -> None:
        if response.usage.input_tokens:
            self._bytes_per_token = min(4.0, max(2.0, self._size() / response.usage.input_tokens))
        self.turns.append(responses.sendable(response))

    def make_room(self, read_in_part: ModelResponse | None = None) -> bool:
        """Shortens results after an overflow, or after a server read only a part. Returns whether any got shorter."""
        size = self._size()
        if read_in_part is None:
            self._room_found = min(self._room_found, size * _USABLE)
            self._shorten(size * _KEPT_BY_A_CUT)
        else:
            # Never less than Ollama's default, since a server may count only what it had not cached.
            window = max(read_in_part.usage.input_tokens, _OLLAMA_WINDOW)
            self._room_found = min(self._room_found, window * _USABLE * _USUAL_BYTES_PER_TOKEN)
            self._shorten(self._room_found)
        return self._size() < size

    def was_read_in_part(self, response: ModelResponse) -> bool:
        """Whether the server counted far fewer tokens than it was sent."""
        read = response.usage.input_tokens
        if read < _SMALLEST_WINDOW or self._size() < 5 * read:
            return False
        return read < 0.8 * sum(_PIECE.subn("", text)[1] for _, text in self._texts())

    def _shorten(self, goal: float) -> None:
        """Cuts results down to `goal` bytes in all, oldest first. Those not yet seen share the room that is left."""
        excess = self._size() - goal
        results = [(place, text) for place, text in self._texts() if self._is_result(place)]
        unseen = sum(_length(text) for place, text in results if place[0] == len(self.turns) - 1)
        share = None
        for place, text in results:
            if place[0] == len(self.turns) - 1 and share is None:
                share = 1 - excess / max(unseen, 1)
            kept = _STUB_BYTES if share is None else max(_STUB_BYTES, int(_length(text) * share) - len(_NOTICE))
            if excess > 0 and _length(text) > kept + len(_NOTICE):
                self._shortened[place] = text.encode()[:kept].decode(errors="ignore") + _NOTICE
                excess -= _length(text) - _length(self._shortened[place])

    def _is_result(self, place: _Place) -> bool:
        return isinstance(self.turns[place[0]].parts[place[1]], ToolReturnPart)

    def _size(self) -> int:
        instructions = getattr(self.turns[0], "instructions", None) or ""
        return _length(instructions) + sum(_length(text) for _, text in self._texts())

    def _texts(self) -> Iterator[tuple[_Place, str]]:
        """The text of each part, as it is sent. Reasoning is left out, since most servers do not read it again."""
        for index, turn in enumerate(self.turns):
            for position, part in enumerate(turn.parts):
                text = getattr(part, "content", None)
                if isinstance(part, ToolCallPart):
                    yield (index, position), responses.arguments_text(part)
                elif part.part_kind != "thinking" and isinstance(text, str):
                    yield (index, position), self._shortened.get((index, position), text)

    def _shown(self, index: int, turn: ModelMessage) -> ModelMessage:
        if not isinstance(turn, ModelRequest):
            return turn
        parts: list[Any] = list(turn.parts)
        for position, part in enumerate(parts):
            if (index, position) in self._shortened:
                parts[position] = replace(part, content=self._shortened[index, position])
        return replace(turn, parts=parts)


def _length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
