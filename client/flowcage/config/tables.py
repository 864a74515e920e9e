"""What every table of the file has in common: strict types, known keys, and paths that start at the file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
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
    """A key that is left out is `None` here, so that each default lives only in the class that it configures."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, table: object) -> object:
        refuse_unknown_keys(table, cls.model_fields)
        return table

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}


def table_of(settings: type[BaseModel]) -> type[Table]:
    """A table with the keys and the checks of `settings`, in which each may be left out."""
    fields: dict[str, Any] = {
        name: (field.rebuild_annotation() | None, None) for name, field in settings.model_fields.items()
    }
    return create_model(f"{settings.__name__}Table", __base__=Table, **fields)


def path_from_file(written: object, info: ValidationInfo) -> Path:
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


def explain(error: ValidationError, homes: dict[str, str] | None = None) -> str:
    """Every fault, with no value in it: one may be a secret. `homes` gives the table in which a key belongs."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False):
        cause = fault.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKey) and homes and cause.key in homes and "mcp_servers" not in fault["loc"]:
            reason = f"unknown key {cause.key!r} here; it belongs {homes[cause.key]}"
        else:
            reason = str(cause or _WORDING.get(fault["type"], fault["msg"].replace("Input should", "must")))
        faults.append(f"{one_line(path_text(fault['loc']))}: {reason}" if fault["loc"] else reason)
    return "; ".join(faults)
