"""The regular expressions and globs that a model gives to the file tools."""

import re
from fnmatch import fnmatchcase

from flowcage.providers.folders import Keywords
from flowcage.providers.model.file_text import as_text
from flowcage.providers.model.tools import ToolError
from flowcage.seam.text import well_formed

# One element of a valid RE2 pattern, with the repetition that follows it.
_ELEMENT = re.compile(
    r"""
    (?P<atom>
        \[ \^? \]? (?: \[:\^?[a-z]+:\] | \\. | [^\]\\] )* \]     # a character class
      | \\[pPx] \{ [^}]* \} | \\[pP]. | \\x.. | \\[0-7]{1,3}     # an escape of several characters
      | \\.
      | \(\? [a-zA-Z-]* \)                                       # flags
      | .
    )
    (?P<repetition> (?: [*+?] | \{ [0-9,]+ \} )* )
    """,
    re.VERBOSE | re.DOTALL,
)
_LITERAL = re.compile(r"\\[ -/:-@\[-`{-~]|(?![\\.^$|()\[{])[ -~]")
_CASE_FLAG = re.compile(r"\(\?[a-zA-Z-]*i")
# `\Q` changes what every later character means, and a repetition after flags applies to what came before them.
_NOT_ANALYSED = re.compile(r"\\Q|\(\?[a-zA-Z-]*\)[*+?{]")


class Regex:
    """A pattern in RE2, which matches in linear time and releases the GIL. Python's `re` does neither."""

    def __init__(self, pattern: str, *, ignore_case: bool = False) -> None:
        # Loaded here, since it takes a megabyte and many hosts never search.
        import re2  # type: ignore[import-untyped]

        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        options.max_mem = 1 << 20
        options.case_sensitive = not ignore_case
        try:
            self._compiled = re2.compile(well_formed(pattern).encode(), options)
        except re2.error as error:
            raise ToolError(f"the pattern is not valid RE2: {as_text(error.args[0])}") from None
        self.is_ascii = pattern.isascii()
        # A search for other characters must see every file, to count those that are in another encoding.
        self.keywords = _keywords(pattern, ignore_case) if self.is_ascii else Keywords()

    def matches(self, line: bytes) -> bool:
        return self._compiled.search(line) is not None


def _keywords(pattern: str, ignore_case: bool) -> Keywords:
    """The longest literal text of each alternative, outside all groups. Files without any need not be searched."""
    if _NOT_ANALYSED.search(pattern):
        return Keywords()
    ignore_case = ignore_case or bool(_CASE_FLAG.search(pattern))
    alternatives, depth = [[""]], 0
    for atom, repetition in _ELEMENT.findall(pattern):
        literals = alternatives[-1]
        depth += (atom == "(") - (atom == ")")
        # Without case, `k` also matches the Kelvin sign, and `s` the long s.
        has_other_forms = ignore_case and atom in "KSks"
        if atom == "|" and depth == 0:
            alternatives.append([""])
        elif depth == 0 and _LITERAL.fullmatch(atom) and not (repetition or has_other_forms):
            literals[-1] += atom[-1]
        else:
            literals.append("")
    words = tuple(max(literals, key=len) for literals in alternatives)
    return Keywords(words, ignore_case) if all(words) else Keywords()


class Glob:
    """Matches a file by its name or by any end of its path."""

    def __init__(self, glob: str) -> None:
        if re.search(r"\{[^{},]*,[^{}]*\}", glob):
            raise ToolError("a glob cannot list choices in braces: make one call for each")
        # For fnmatch, `*` crosses folders already, and `**/` would demand at least one.
        self._glob = glob.removeprefix("./").removeprefix("**/").replace("**/", "*") or "*"

    def matches(self, file: str) -> bool:
        return fnmatchcase(file, self._glob) or fnmatchcase(file, f"*/{self._glob}")
