"""A child's turns, and as much of them as fits in the model's context."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart

from flowcage.models import responses
from flowcage.models.sizes import byte_length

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
    """The turns to send. It shortens the results of tools once they no longer fit."""

    def __init__(self, window: int | None) -> None:
        self.turns: list[ModelMessage] = []
        self._window = window
        self._bytes_per_token = _USUAL_BYTES_PER_TOKEN
        self._room_found = float("inf")
        self._size = 0
        """The bytes of the instructions and of `_texts`."""
        self._pieces = self._turns_with_pieces_counted = 0

    def messages(self) -> list[ModelMessage]:
        """What to send next."""
        room = min(self._room_found, (self._window or float("inf")) * _USABLE * self._bytes_per_token)
        if self._size > room:
            self._shorten(room * _KEPT_BY_A_CUT)
        return list(self.turns)

    def add(self, turn: ModelMessage) -> None:
        if not self.turns:
            self._size = byte_length(getattr(turn, "instructions", None) or "")
        self.turns.append(turn)
        self._size += sum(byte_length(text) for _, text in self._texts(len(self.turns) - 1))

    def add_earlier(self, turn: ModelMessage, instructions: str | None) -> None:
        """For a turn of an earlier call in the thread."""
        if isinstance(turn, ModelResponse):
            self.add_reply(turn)
        else:
            self.add(replace(turn, instructions=instructions))

    def add_reply(self, response: ModelResponse) -> None:
        if response.usage.input_tokens:
            self._bytes_per_token = min(4.0, max(2.0, self._size / response.usage.input_tokens))
        self.add(responses.sendable(response))

    def make_room(self, read_in_part: ModelResponse | None = None) -> bool:
        """Shortens results after an overflow, or after a server read only a part. Returns whether any got shorter."""
        size = self._size
        if read_in_part is None:
            self._room_found = min(self._room_found, size * _USABLE)
            self._shorten(size * _KEPT_BY_A_CUT)
        else:
            # Never less than Ollama's default, since a server may count only what it had not cached.
            window = max(read_in_part.usage.input_tokens, _OLLAMA_WINDOW)
            self._room_found = min(self._room_found, window * _USABLE * _USUAL_BYTES_PER_TOKEN)
            self._shorten(self._room_found)
        return self._size < size

    def was_read_in_part(self, response: ModelResponse) -> bool:
        """Whether the server counted far fewer tokens than it was sent."""
        read = response.usage.input_tokens
        if read < _SMALLEST_WINDOW or self._size < 5 * read:
            return False
        self._pieces += sum(_PIECE.subn("", text)[1] for _, text in self._texts(self._turns_with_pieces_counted))
        self._turns_with_pieces_counted = len(self.turns)
        return read < 0.8 * self._pieces

    def _shorten(self, goal: float) -> None:
        """Cuts results down to `goal` bytes in all, oldest first. Those not yet seen share the room that is left."""
        results = [(place, text) for place, text in self._texts() if self._is_result(place)]
        unseen = sum(byte_length(text) for place, text in results if place[0] == len(self.turns) - 1)
        share = None
        for place, text in results:
            if place[0] == len(self.turns) - 1 and share is None:
                share = 1 - (self._size - goal) / max(unseen, 1)
            kept = _STUB_BYTES if share is None else max(_STUB_BYTES, int(byte_length(text) * share) - len(_NOTICE))
            if self._size > goal and byte_length(text) > kept + len(_NOTICE):
                shorter = text.encode()[:kept].decode(errors="ignore") + _NOTICE
                self._replace_result(place, shorter)
                self._size -= byte_length(text) - byte_length(shorter)

    def _replace_result(self, place: _Place, text: str) -> None:
        """The turn is replaced too, and not changed, since `InputBound` compares it with what was sent before."""
        index, position = place
        turn: Any = self.turns[index]
        parts = list(turn.parts)
        parts[position] = replace(parts[position], content=text)
        self.turns[index] = replace(turn, parts=parts)
        self._pieces = self._turns_with_pieces_counted = 0

    def _is_result(self, place: _Place) -> bool:
        return isinstance(self.turns[place[0]].parts[place[1]], ToolReturnPart)

    def _texts(self, first_turn: int = 0) -> Iterator[tuple[_Place, str]]:
        """The text of each part, as it is sent. Reasoning is left out, since most servers do not read it again."""
        for index, turn in enumerate(self.turns[first_turn:], first_turn):
            for position, part in enumerate(turn.parts):
                text = getattr(part, "content", None)
                if isinstance(part, ToolCallPart):
                    yield (index, position), responses.arguments_text(part)
                elif part.part_kind != "thinking" and isinstance(text, str):
                    yield (index, position), text
