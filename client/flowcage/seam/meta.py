"""A workflow's description of itself."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictStr, ValidationError

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.model import Frozen
from flowcage.seam.text import clip, path_text, well_formed


def _refuse_null(value: object) -> object:
    if value is None:
        raise ValueError("leave it out instead of giving null")
    return value


_Text = Annotated[StrictStr, AfterValidator(well_formed)]
_Name = Annotated[StrictStr, Field(min_length=1)]
_Optional = Annotated[_Text | None, BeforeValidator(_refuse_null)]
_FAULTS_SHOWN = 50
_WORDING = {
    "extra_forbidden": "unknown key",
    "missing": "is required",
    "model_type": "must be an object",
    "string_too_short": "must not be empty",
    "string_type": "must be a string",
    "tuple_type": "must be a list",
}


class PhaseMeta(Frozen):
    title: _Name
    detail: _Optional = None
    provider: _Optional = None
    model: _Optional = None


class Meta(Frozen):
    model_config = ConfigDict(serialize_by_alias=True)

    name: _Name
    description: _Name
    when_to_use: _Optional = Field(default=None, alias="whenToUse")
    phases: tuple[PhaseMeta, ...] = ()


def with_named_phases(data: Any) -> Any:
    """Claude Code lets `phases` list bare titles."""
    phases = data.get("phases") if isinstance(data, dict) else None
    if isinstance(phases, list):
        return data | {"phases": [{"title": phase} if isinstance(phase, str) else phase for phase in phases]}
    return data


def parse_meta(data: Any, on_unknown_key: Callable[[str], None] | None = None) -> Meta:
    """Validate `data`, reporting all faults at once. With `on_unknown_key`, unknown keys are only warnings."""
    try:
        return Meta.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
    if on_unknown_key is not None:
        unknown = [path_text(fault["loc"]) for fault in faults if fault["type"] == "extra_forbidden"]
        faults = [fault for fault in faults if fault["type"] != "extra_forbidden"]
        if not faults:
            on_unknown_key(f"meta has keys that flowcage does not use: {clip(', '.join(unknown), 500)}")
            return Meta.model_validate(data, extra="ignore")
    listed = "; ".join(
        f"{clip(path_text(fault['loc']), 200) or 'meta'}: {_WORDING.get(fault['type'], fault['msg'])}"
        for fault in faults[:_FAULTS_SHOWN]
    )
    raise WorkflowError(
        ErrorCode.META_INVALID,
        f"invalid meta: {listed}. Its form is "
        "{name, description, whenToUse?, phases?: [{title, detail?, provider?, model?}]}",
    )
