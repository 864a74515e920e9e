"""The base of the seam's models."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from flowcage.seam.text import well_formed

Text = Annotated[str, AfterValidator(well_formed)]
"""For a field that a script or a provider fills: whatever it is given, it can be encoded."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
