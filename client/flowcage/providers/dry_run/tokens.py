"""A script as its tokens, nested by their brackets. Nothing is evaluated."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pygments.lexer import include, inherit
from pygments.lexers.javascript import JavascriptLexer
from pygments.token import Comment, Error, Name, Number, Punctuation, String, is_token_subtype

Kind = Literal["name", "string", "number", "symbol", "brackets"]
_CLOSERS = {"(": ")", "[": "]", "{": "}", "${": "}", "`": "`"}


@dataclass(eq=False, slots=True)
class Token:
    """A pair of brackets, or a template literal, is one token. Its `text` is the opening mark."""

    kind: Kind
    text: str
    line: int = 1
    parent: "Token | None" = None
    place: int = 0
    """Its index among its parent's `children`."""
    children: list["Token"] = field(default_factory=list)

    @property
    def code(self) -> str:
        """Its text, unless it is a string, whose text must not be taken for code."""
        return "" if self.kind == "string" else self.text

    @property
    def is_plain_text(self) -> bool:
        """Whether it is a string with no escapes, so that its `text` is its value."""
        return self.kind == "string" and "\\" not in self.text

    def beside(self, steps: int) -> "Token":
        """The token that many places further on in the same brackets, or an empty one."""
        siblings, place = self.parent.children if self.parent else [], self.place + steps
        return siblings[place] if 0 <= place < len(siblings) else _NOTHING

    def outwards(self) -> Iterator["Token"]:
        """Itself, and then each pair of brackets around it."""
        token: Token | None = self
        while token is not None:
            yield token
            token = token.parent

    def items(self) -> list[list["Token"]]:
        """The tokens between each two of its commas."""
        items: list[list[Token]] = [[]]
        for child in self.children:
            if child.code == ",":
                items.append([])
            else:
                items[-1].append(child)
        return [item for item in items if item]

    def argument(self, index: int) -> list["Token"]:
        """One of its `items`, or no tokens if it has fewer."""
        items = self.items()
        return items[index] if index < len(items) else []


_NOTHING = Token("symbol", "")


class _Lexer(JavascriptLexer):
    """Pairs the braces inside a template's `${...}`, which its base class ends at the first `}`."""

    _OPENS = (r"\{", Punctuation, ("braces", "slashstartsregex"))
    tokens: ClassVar[dict[str, list[Any]]] = {
        "interp-inside": [_OPENS, inherit],
        "braces": [_OPENS, (r"\}", Punctuation, "#pop"), include("root")],
    }


def read_tokens(script: str) -> tuple[list[Token], bool]:
    """All tokens in the script's order, and whether they can be relied on.

    The lexer has no grammar, so it takes a rare regular expression for code. Quotes and brackets then fail to pair up.
    """
    tokens: list[Token] = []
    top = inside = Token("brackets", "")
    line, is_sound = 1, True
    for _, lexed, text in _Lexer().get_tokens_unprocessed(script):
        kind: Kind | None = "symbol"
        if lexed in (String.Single, String.Double):
            kind = "string"
            is_sound &= "\n" not in text.replace("\\\n", "")
        elif text == _CLOSERS.get(inside.text) and (inside.text == "`") == (lexed is String.Backtick):
            kind, inside = None, inside.parent or top
        elif (inside.text == "`" and lexed is not String.Interpol) or is_token_subtype(lexed, Comment):
            kind = None
        elif text in _CLOSERS:
            kind = "brackets"
        elif is_token_subtype(lexed, Name):
            kind = "name"
        elif is_token_subtype(lexed, Number):
            kind = "number"
        elif lexed is Error or text in _CLOSERS.values():
            is_sound = False
        if kind is not None and text.strip():
            token = Token(kind, text[1:-1] if kind == "string" else text, line, inside, len(inside.children))
            inside.children.append(token)
            tokens.append(token)
            inside = token if kind == "brackets" else inside
        line += text.count("\n")
    return tokens, is_sound and inside is top
