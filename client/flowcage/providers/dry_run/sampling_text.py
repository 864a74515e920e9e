"""Made-up strings that fit a `format` or a `pattern`. They are only guesses, which the caller validates."""

import re
import string
import uuid
import warnings
from datetime import UTC, datetime
from random import Random

# The standard library has no public parser of patterns, and the generators on PyPI put no bound on their output.
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_ALPHABET = string.ascii_letters + string.digits
_RARER = "_-./ " + string.punctuation + "\té"
_CATEGORIES = {
    "CATEGORY_DIGIT": r"\d",
    "CATEGORY_NOT_DIGIT": r"\D",
    "CATEGORY_SPACE": r"\s",
    "CATEGORY_NOT_SPACE": r"\S",
    "CATEGORY_WORD": r"\w",
    "CATEGORY_NOT_WORD": r"\W",
}
# JavaScript's syntax that Python's parser lacks. Any other escape is matched too, so that it is stepped over.
_FOREIGN_SYNTAX = re.compile(r"\\p\{(\w+)\}|\\.|(\(\?<\w+>)", re.DOTALL)


class PatternTooHard(Exception):
    def __init__(self, reason: str, steps: int = 0) -> None:
        super().__init__(reason)
        self.steps = steps


def formatted_text(name: str, random: Random) -> str | None:
    """A string in the format `name`, or `None` if that format puts no constraint on it."""
    moment = datetime.fromtimestamp(random.randrange(1_700_000_000, 1_800_000_000), UTC)
    number = random.randrange(1, 10_000)
    url = f"https://example.com/{number}"
    return {
        "date-time": f"{moment:%Y-%m-%dT%H:%M:%SZ}",
        "date": f"{moment:%Y-%m-%d}",
        "time": f"{moment:%H:%M:%SZ}",
        "duration": f"PT{number}S",
        **dict.fromkeys(("email", "idn-email"), f"user{number}@example.com"),
        **dict.fromkeys(("hostname", "idn-hostname"), f"host{number}.example.com"),
        "ipv4": f"192.0.2.{number % 255}",
        "ipv6": f"2001:db8::{number}",
        **dict.fromkeys(("uri", "url", "iri", "uri-reference", "iri-reference", "uri-template"), url),
        "uuid": str(uuid.UUID(int=random.getrandbits(128), version=4)),
        "json-pointer": f"/items/{number}",
        "relative-json-pointer": f"0/items/{number}",
    }.get(name)


def matching_text(pattern: str, length: int, random: Random, most_steps: int) -> tuple[str, int]:
    """A match of `pattern`, as near to `length` characters as comes easily, and the steps that it took."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(_FOREIGN_SYNTAX.sub(_as_python, pattern))
        writer = _MatchWriter(random, spare=length - tree.getwidth()[0], most_steps=most_steps)
        text = writer.sequence(tree)
    except (re.error, OverflowError, RecursionError) as error:
        raise PatternTooHard(str(error)) from None
    # A pattern may match anywhere, so an end without an anchor can be padded.
    if len(text) < length and "AT_END" not in writer.anchors:
        text = text.ljust(length, "x")
    elif len(text) < length and "AT_BEGINNING" not in writer.anchors:
        text = text.rjust(length, "x")
    return text, writer.steps


def _as_python(found: re.Match[str]) -> str:
    if unicode_property := found[1]:
        return {"Lu": "A", "N": "1", "Nd": "1", "P": r"\.", "Z": " ", "Zs": " "}.get(unicode_property, "a")
    return "(" if found[2] else found[0]


class _MatchWriter:
    def __init__(self, random: Random, spare: int, most_steps: int) -> None:
        self._random = random
        self._spare = max(0, spare)
        """Characters that optional repeats may still add."""
        self._most_steps = most_steps
        self.steps = 0
        self.anchors: set[str] = set()

    def sequence(self, tree: Any) -> str:
        self._step(1 + len(tree))
        return "".join(self._node(operation.name, argument) for operation, argument in tree)

    def _step(self, count: int) -> None:
        self.steps += count
        if self.steps > self._most_steps:
            raise PatternTooHard("a match would be too long", self.steps)

    def _node(self, operation: str, argument: Any) -> str:
        match operation:
            case "LITERAL":
                return chr(argument)
            case "NOT_LITERAL" | "ANY":
                return self._random.choice([letter for letter in "abcdef" if ord(letter) != argument])
            case "IN":
                return self._member(argument)
            case "BRANCH":
                return self.sequence(self._random.choice(argument[1]))
            case "SUBPATTERN":
                return self.sequence(argument[-1])
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(*argument)
            case "AT":
                self.anchors.add(argument.name)
                return ""
        raise PatternTooHard(f"it uses {operation}", self.steps)

    def _repeat(self, least: int, most: int, body: Any) -> str:
        width = max(1, body.getwidth()[0])
        room = min(most - least, self._spare // width)
        extra = self._random.choice([room, self._random.randint(0, room)])
        self._spare -= extra * width
        return "".join(self.sequence(body) for _ in range(least + extra))

    def _member(self, items: Any) -> str:
        negated = items[0][0].name == "NEGATE"
        if not negated:
            operation, argument = self._random.choice(items)
            if operation.name != "CATEGORY":
                return chr(argument if operation.name == "LITERAL" else self._random.randint(*argument))
        for character in (*self._random.choices(_ALPHABET, k=6), *string.digits, *_RARER):
            self._step(len(items))
            if any(_covers(operation.name, argument, character) for operation, argument in items) != negated:
                return character
        raise PatternTooHard("a character class excludes every common character", self.steps)


def _covers(operation: str, argument: Any, character: str) -> bool:
    match operation:
        case "LITERAL":
            return bool(ord(character) == argument)
        case "RANGE":
            return bool(argument[0] <= ord(character) <= argument[1])
        case "CATEGORY":
            return re.match(_CATEGORIES[argument.name], character, re.ASCII) is not None
    return False
