"""A JSON Schema as a TypeScript type. The schema may be anybody's, so none of its text can become code."""

import json
import re
from typing import Any

from flowcage.schemas.vetting import resolve_ref
from flowcage.seam.errors import WorkflowError
from flowcage.seam.text import clip, printable

_SCALARS = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean", "null": "null"}
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_COMMENT_LENGTH = 2000
# Beyond these a type is `any`. A few references can stand for millions of nodes.
_MOST_NODES = 1000
_MOST_DEPTH = 20


def type_of(schema: dict[str, Any], indent: str = "") -> str:
    """Rules that TypeScript cannot state, such as a pattern, are left out."""
    return _Writer(schema).write(schema, indent, ())


def comment(text: object, indent: str) -> str:
    """A documentation comment and its line break, or nothing if there is no text."""
    if not isinstance(text, str) or not text.strip():
        return ""
    lines = printable(clip(text.strip(), _COMMENT_LENGTH)).replace("*/", "*\\/").split("\n")
    if len(lines) == 1:
        return f"{indent}/** {lines[0]} */\n"
    return "".join([f"{indent}/**\n", *(f"{indent} * {line}".rstrip() + "\n" for line in lines), f"{indent} */\n"])


class _Writer:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._room = _MOST_NODES

    def write(self, node: Any, indent: str, above: tuple[int, ...]) -> str:
        self._room -= 1
        if not isinstance(node, dict) or self._room < 0 or len(above) > _MOST_DEPTH or id(node) in above:
            return "never" if node is False else "any"
        above = (*above, id(node))
        match node:
            case {"$ref": reference}:
                try:
                    return self.write(resolve_ref(self._root, reference), indent, above)
                except WorkflowError:
                    return "any"
            case {"const": value}:
                return _literal(value)
            case {"enum": [*values]}:
                return _union([_literal(value) for value in values])
            case {"properties": dict()} if node.get("type", "object") == "object":
                return self._object(node, indent, above)
            case {"anyOf": [*branches]} | {"oneOf": [*branches]} | {"allOf": [_] as branches}:
                return _union([self.write(branch, indent, above) for branch in branches])
            case {"type": [*kinds]}:
                return _union([self._of_kind(kind, node, indent, above) for kind in kinds])
        return self._of_kind(node.get("type"), node, indent, above)

    def _of_kind(self, kind: object, node: dict[str, Any], indent: str, above: tuple[int, ...]) -> str:
        if kind == "object":
            return self._object(node, indent, above)
        if kind != "array":
            return _SCALARS.get(str(kind), "any")
        item = "any" if "prefixItems" in node else self.write(node.get("items"), indent, above)
        return f"{item}[]" if item.isalpha() else f"({item})[]"

    def _object(self, node: dict[str, Any], indent: str, above: tuple[int, ...]) -> str:
        properties, required = node.get("properties"), node.get("required")
        if not isinstance(properties, dict) or not properties:
            return f"Record<string, {self.write(node.get('additionalProperties'), indent, above)}>"
        inner, lines = f"{indent}  ", []
        for name, rule in properties.items():
            key = name if _IDENTIFIER.fullmatch(name) else json.dumps(name)
            mark = "" if isinstance(required, list) and name in required else "?"
            about = comment(rule.get("description"), inner) if isinstance(rule, dict) and self._room > 0 else ""
            lines.append(f"{about}{inner}{key}{mark}: {self.write(rule, inner, above)};\n")
        if node.get("additionalProperties"):
            lines.append(f"{inner}[name: string]: any;\n")
        return f"{{\n{''.join(lines)}{indent}}}"


def _literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str | int | None) else "number" if isinstance(value, float) else "any"


def _union(types: list[str]) -> str:
    return " | ".join(dict.fromkeys(types)) or "never"
