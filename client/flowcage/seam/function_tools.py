"""How a Python function becomes a tool for scripts. The schemas come from its type hints."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NotRequired

import anyio
from anyio.to_thread import run_sync
from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from flowcage.seam.errors import describe, misconfigured
from flowcage.seam.text import faults_text
from flowcage.seam.tool_definitions import BadArguments, Invocation, ToolDefinition

_FAULTS_SHOWN = 10


def define_function(name: str, function: Callable[..., Any]) -> ToolDefinition:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise misconfigured(f"the tool {name} is a generator: make it return a list")
    try:
        signature = inspect.signature(function, eval_str=True)
        # What the host has fixed with `partial`, a script must not replace.
        fixed = function.keywords if isinstance(function, partial) else {}
        fields = {key: _field(each) for key, each in signature.parameters.items() if key not in fixed}
        typed_dict: Any = TypedDict
        parameters = TypeAdapter[dict[str, Any]](typed_dict(name, fields))
        input_schema = parameters.json_schema() | {"additionalProperties": False}
        output_schema = None
        if signature.return_annotation is not signature.empty:
            output_schema = TypeAdapter(signature.return_annotation).json_schema(mode="serialization")
    except Exception as error:
        reason = describe(error).partition("\n")[0].partition(". Set `arbitrary_types_allowed")[0]
        raise misconfigured(f"the tool {name} needs named parameters and a result of JSON types ({reason})") from None

    async def bind(arguments: dict[str, Any]) -> Invocation:
        try:
            # From JSON, since only then does strict mode take a string for a date or an object for a dataclass.
            checked = parameters.validate_json(json.dumps(arguments), strict=True, extra="forbid")
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)
            raise BadArguments(faults_text(faults[:_FAULTS_SHOWN])) from None
        return partial(_call, partial(function, **checked))

    documented = function.func if isinstance(function, partial) else function
    return ToolDefinition(inspect.getdoc(documented) or "", input_schema, output_schema, bind)


def _field(parameter: inspect.Parameter) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"{parameter.name} is {parameter.kind.description}")
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    if isinstance(parameter.default, FieldInfo):
        return Annotated[annotation, parameter.default]
    return annotation if parameter.default is parameter.empty else NotRequired[annotation]


async def _call(function: Callable[[], Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function()
    # With a limiter of its own, so that slow tools cannot use up the threads that the engine needs.
    result = await run_sync(function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return await result if inspect.isawaitable(result) else result
