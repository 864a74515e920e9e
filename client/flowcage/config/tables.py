"""What every table of the file has in common: strict types, known keys, and paths that start at the file."""

from collections.abc import Iterable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    model_validator,
)

from flowcage.project.links import refuse_link_out
from flowcage.seam.errors import WorkflowError, nearest
from flowcage.seam.text import one_line, path_text

_WORDING = {
    "bool_type": "must be true or false, with no quotes",
    "dict_type": "must be a table",
    "float_type": "must be a number, with no quotes",
    "int_type": "must be a whole number, with no quotes",
    "list_type": "must be a list, in square brackets",
    "missing": "is required",
    "model_type": "must be a table",
    "string_type": "must be a string, in quotes",
    "tuple_type": "must be a list, in square brackets",
}


class UnknownKey(ValueError):
    def __init__(self, key: str, known: Iterable[str]) -> None:
        super().__init__(f"unknown key {one_line(key, 80)!r}; did you mean {nearest(key, known)!r}?")
        self.key = key


def refuse_unknown_keys(table: object, known: Iterable[str]) -> None:
    for key in table if isinstance(table, dict) else ():
        if key not in known:
            raise UnknownKey(key, known)


class Table(BaseModel):
    """A table of the file. A key that is left out is `None`, so that its default stays in the class that it sets up."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, table: object) -> object:
        refuse_unknown_keys(table, cls.model_fields)
        return table

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}


def table_of(settings: type, *, without: tuple[str, ...] = ()) -> type[Table]:
    """Make a table with the keys and the checks of `settings`, which is a dataclass or a pydantic model.

    A subclass declares a key again only if TOML writes it differently, such as a list for a tuple.
    """
    keys: dict[str, Any] = {}
    for name, annotation, is_required in _fields(settings):
        if name in without:
            continue
        # A value may be a secret, so none is shown.
        keys[name] = (annotation, Field(repr=False)) if is_required else (annotation | None, Field(None, repr=False))
    return create_model(f"{settings.__name__}Table", __base__=Table, **keys)


def _fields(settings: Any) -> list[tuple[str, Any, bool]]:
    """The name and type of each field, and whether it is required."""
    if issubclass(settings, BaseModel):
        return [(name, each.rebuild_annotation(), each.is_required()) for name, each in settings.model_fields.items()]
    types = get_type_hints(settings, include_extras=True)
    return [(each.name, types[each.name], each.default is each.default_factory is MISSING) for each in fields(settings)]


def path_from_file(written: object, info: ValidationInfo) -> Path:
    """Resolve a path against the file's folder, which is the validation's context."""
    if isinstance(written, Path):
        return written
    if not isinstance(written, str) or not written or "\0" in written:
        raise ValueError("must be a path, in quotes")
    folder: Path = info.context or Path.cwd()
    try:
        path = folder / Path(written).expanduser()
        refuse_link_out(path)
    except WorkflowError as error:
        raise ValueError(error.message) from None
    except RuntimeError:
        raise ValueError("begins with the ~ of an unknown user; write the path out") from None
    return path


FilePath = Annotated[Path, BeforeValidator(path_from_file)]


def explain(error: ValidationError, places: dict[str, str] | None = None) -> str:
    """Describe every fault, without its value, which may be a secret. `places` says in which table each key belongs."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False):
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKey) and places and cause.key in places:
            reason = f"unknown key {cause.key!r} here; it belongs {places[cause.key]}"
        else:
            reason = str(cause or _WORDING.get(fault["type"], fault["msg"].replace("Input should", "must")))
        faults.append(f"{one_line(path_text(fault['loc']))}: {reason}" if fault["loc"] else reason)
    return "; ".join(faults)
