"""Building HTML as a tree, never from strings, so that no text can become markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from flowcage.seam.text import printable

Content = Element | str | None | Iterable["Content"]


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """Build an element. `name` may carry classes, as in `div.row.failed`."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): printable(str(value)) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    _append(element, content)
    return element


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str) and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + printable(content)
    elif isinstance(content, str):
        parent.text = (parent.text or "") + printable(content)
    elif content is not None:
        for part in content:
            _append(parent, part)


def opened(is_open: bool) -> dict[str, str]:
    """Give the attributes that make a `details` element open or closed."""
    return {"open": ""} if is_open else {}


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
