"""The calls of hooks that are written out in a script, for `flowcage check`.

They are found by reading the script's tokens, so those on every branch are seen, but nothing that is computed.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from flowcage.providers.dry_run.tokens import Token, read_tokens

Expression = list[Token]
_DECLARES = ("const", "let", "var", "function", "class")
_TAKE_OPTIONS = ("agent", "sh", "ask")


class Option(NamedTuple):
    key: Token
    value: Expression
    """Empty if something later in the object may replace it."""


class Outline:
    def __init__(self, script: str) -> None:
        self.tokens, self.is_sound = read_tokens(script)
        self.mentions: defaultdict[str, list[Token]] = defaultdict(list)
        """Where each name stands for a variable, and not for a property or a method."""
        for token in self.tokens:
            if token.kind == "name" and not _is_a_property(token):
                self.mentions[token.text].append(token)
        self._scopes: dict[str, set[Token | None]] = {}
        self._constants: dict[str, Token | None] = {}

    def calls(self, name: str) -> Iterator[Token]:
        """The parentheses of each call of the global `name`, where the script has nothing of its own by that name."""
        return (token.beside(1) for token in self._uses_of_global(name) if token.beside(1).code == "(")

    def methods_called(self, name: str) -> Iterator[Token]:
        """Likewise the name of each method that is called on the global `name`."""
        for token in self._uses_of_global(name):
            if token.beside(1).code == "." and token.beside(3).code == "(":
                yield token.beside(2)

    def _uses_of_global(self, name: str) -> Iterator[Token]:
        return (token for token in self.mentions.get(name, ()) if self._own_scopes(name).isdisjoint(token.outwards()))

    def defines(self, name: str) -> bool:
        """Whether the script has something of its own by this name at its top level."""
        return any(scope is not None and scope.parent is None for scope in self._own_scopes(name))

    def _own_scopes(self, name: str) -> set[Token | None]:
        if name not in self._scopes:
            self._scopes[name] = {_scope_declared_by(token) for token in self.mentions.get(name, ())}
        return self._scopes[name]

    def literal(self, value: Expression) -> Token | None:
        """The one token that `value` is, or stands for as a constant."""
        if len(value) != 1:
            return None
        if value[0].kind != "name":
            return value[0]
        name = value[0].text
        if name not in self._constants:
            self._constants[name] = self._constant(name)
        return self._constants[name]

    def _constant(self, name: str) -> Token | None:
        """The value of a name that is declared once and never changed."""
        mentions = self.mentions.get(name, [])
        changes = [token for token in mentions if _scope_declared_by(token) or _is_assigned(token)]
        if len(changes) != 1 or changes[0].beside(1).code != "=":
            return None
        declared, value, after = changes[0], changes[0].beside(2), changes[0].beside(3)
        ends = after.code in ("", ";", ",") or (after.code.isidentifier() and after.line > value.line)
        if value.kind == "name" or not ends or declared.beside(-1).code not in (*_DECLARES, ","):
            return None
        # A parameter's default is no constant.
        if declared.parent is None or _scope_declared_by(declared) is not declared.parent:
            return None
        # Whatever else gets an object or a list may change it.
        is_kept = value.code not in ("{", "[") or all(token is declared or _only_reads(token) for token in mentions)
        return value if is_kept else None

    def options(self, braces: Token) -> list[Option]:
        """The entries of an object whose keys are written out, with those of the constants that are spread into it."""
        items = []
        for item in braces.items():
            spread = self.literal(item[1:]) if item[0].code == "..." else None
            items += spread.items() if spread is not None and spread.code == "{" else [item]
        found: dict[str, Option] = {}
        is_final = True
        for item in reversed(items):
            if item[0].code in ("...", "["):
                is_final = False
            elif (len(item) == 1 or item[1].code == ":") and "\\" not in item[0].text:
                # `{model}` is short for `{model: model}`.
                found.setdefault(item[0].text, Option(item[0], (item[2:] or item) if is_final else []))
        return list(found.values())


def _is_a_property(name: Token) -> bool:
    before, after = name.beside(-1).code, name.beside(1).code
    is_a_key = after == ":" and before in ("", ",")
    is_a_method = after == "(" and name.beside(2).code == "{" and "function" not in (before, name.beside(-2).code)
    return (before == "." and name.beside(-2).code != "globalThis") or is_a_key or is_a_method


def _is_assigned(name: Token) -> bool:
    sign = name.beside(1).code
    is_stepped = bool({sign, name.beside(-1).code} & {"++", "--"})
    return is_stepped or (sign.endswith("=") and sign not in ("==", "===", "!=", "!==", "<=", ">="))


def _only_reads(name: Token) -> bool:
    """Whether the name is spread, or is all of a hook's options."""
    if name.beside(1).code not in ("", ",") or name.parent is None:
        return False
    is_for_a_hook = name.parent.code == "(" and name.parent.beside(-1).code in _TAKE_OPTIONS
    return name.beside(-1).code == "..." or (is_for_a_hook and name.beside(-1).code == ",")


def _scope_declared_by(name: Token) -> Token | None:
    """The brackets in which this mention may give the name a meaning of its own. In doubt they are too wide."""
    before, after = name.beside(-1).code, name.beside(1).code
    if before in _DECLARES or (before == "*" and name.beside(-2).code == "function"):
        return _scope_of_declaration(name)
    if after == "=>":
        return name.beside(2) if name.beside(2).code == "{" else name.parent
    if after not in ("", ",", "=") or before not in ("", ",", ":", "..."):
        return _whole_script(name) if after == "=" else None
    # It may be a parameter, or part of a pattern such as `const { agent } = helpers`.
    for brackets in list(name.outwards())[1:]:
        first, following = brackets.beside(-1).code, brackets.beside(1)
        if brackets.code == "(":
            body = brackets.beside(2) if following.code == "=>" else following
            if first not in ("if", "while", "switch") and following.code in ("=>", "{"):
                return body if body.code == "{" else brackets.parent
            break
        if first in _DECLARES or following.code == "=":
            return _scope_of_declaration(brackets) if first in _DECLARES else _whole_script(name)
        if first not in ("", ",", ":"):
            break
    if after == "=":
        return name.parent if before == "," else _whole_script(name)
    return None


def _scope_of_declaration(declared: Token) -> Token | None:
    around = declared.parent
    if declared.beside(-1).code == "var" or around is None:
        return _whole_script(declared)
    if around.code != "(":
        return around
    # The head of a `for`.
    return around.beside(1) if around.beside(1).code == "{" else around.parent


def _whole_script(token: Token) -> Token:
    return list(token.outwards())[-1]
