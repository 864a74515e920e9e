"""Pins the names that the manual shows. To change or remove a line of public_surface.txt needs a changelog entry.

`python -m tests.test_public_surface` writes the file anew.
"""

import enum
import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path
from typing import get_args, is_typeddict

import pydantic
import typer

import flowcage
from flowcage.cli.app import app
from flowcage.config import Config
from flowcage.engine.blocking import RunOptions
from flowcage.seam.meta import Meta
from flowcage.seam.results import CheckResult
from flowcage.seam.spec import ResumeOptions, StartOptions

PINNED = Path(__file__).with_name("public_surface.txt")
WORD = r"-*[A-Za-z_][\w-]*"
# The manual shows the members of these, as in `request.report.usage`, and need not name the class.
REACHED_BY_ATTRIBUTE = {"Event", "Meter", "Reporter", "Reservation", "RunPage", "Transcript"}
MODULES = ("flowcage", "flowcage.testing", "flowcage.testing.model_server", "flowcage.tool")
FUNCTIONS = (
    "flowcage.otel.instrument",
    "flowcage.server.create_app",
    "flowcage.temporal.as_worker",
    "flowcage.temporal.execute_run",
    "flowcage.temporal.start_run",
    "flowcage.tool.langchain.as_tools",
    "flowcage.tool.mcp.as_server",
    "flowcage.tool.openai_agents.as_tools",
    "flowcage.tool.pydantic_ai.as_tools",
)
# Of other classes, only the constructor is public.
WITH_METHODS = (
    "Engine",
    "EventRecorder",
    "Meter",
    "Provider",
    "Reporter",
    "Reservation",
    "Run",
    "Runs",
    "Transcript",
    "Tool",
)

# Of these, only the methods that the manual lists for them.
ONLY = {
    "Run": "result cancel dispose leave",
    "Runs": "submit get list events wait answer cancel pause unpause stop_child restart_child usage transcript remove "
    "view changes",
}


def parameters(name, function):
    """Positional parameters are pinned with their place, and all with their default."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = "" if parameter.default is parameter.empty else f" = {repr(parameter.default) if plain else '...'}"
        if parameter.name != "self":
            yield f"{name}: {parameter.name}{where}{default}"


def is_model(thing):
    return isinstance(thing, type) and issubclass(thing, pydantic.BaseModel)


def models_in(annotation):
    return [annotation] if is_model(annotation) else [m for part in get_args(annotation) for m in models_in(part)]


def fields(name, model):
    for key, field in model.model_fields.items():
        yield f"{name}: {key}" + (f" = {field.default!r}" if isinstance(field.default, str | int) else "")
        for inner in models_in(field.annotation):
            yield from fields(f"{name}.{key}", inner)


def describe(name, thing):
    if members := get_args(thing):
        yield name
        for member in filter(is_model, members):
            yield from (f"{name} {member.model_fields['type'].default}: {key}" for key in member.model_fields)
    elif isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member}" for member in thing)
    elif is_typeddict(thing) or getattr(thing, "_is_protocol", False):
        yield name
    elif is_model(thing):
        yield from fields(name, thing)
    else:
        yield from parameters(name, thing)
    if getattr(thing, "__name__", None) in WITH_METHODS:
        for method, function in inspect.getmembers(thing, inspect.isfunction):
            if not method.startswith("_") and method in ONLY.get(thing.__name__, method).split():
                yield from parameters(f"{name}.{method}", function)


def python_surface():
    yield from fields("flowcage.toml", Config)
    yield from fields("flowcage.Run.meta", Meta)
    yield from fields("flowcage.Engine.check()", CheckResult)
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    for name in (*names, *FUNCTIONS):
        module, _, attribute = name.rpartition(".")
        yield from describe(name, getattr(importlib.import_module(module), attribute))
    yield from (f"flowcage.run: option {option}" for option in RunOptions.__annotations__)
    for method, options in (("start", StartOptions), ("resume", ResumeOptions)):
        yield from (f"flowcage.Engine.{method}: option {option}" for option in options.__annotations__)


def cli_surface(name, command):
    yield from (f"$ {name} {flag}" for parameter in command.params for flag in parameter.opts if flag[0] == "-")
    for word, subcommand in getattr(command, "commands", {}).items():
        yield f"$ {name} {word}"
        yield from cli_surface(f"{name} {word}", subcommand)


def without_prose(schema):
    if not isinstance(schema, dict):
        return schema
    return {key: without_prose(value) for key, value in schema.items() if (key, type(value)) != ("description", str)}


def tool_surface(store):
    engine = flowcage.Engine({"dry": flowcage.DryRunProvider()}, store=store)
    tools = {dialect: flowcage.WorkflowTool(engine, dialect=dialect) for dialect in ("harness", "claude-code")}
    for variant, main in (tools | {"default": flowcage.RalphTool(engine)}).items():
        for tool in (main, *main.companions):
            name = f"tool {tool.name} ({variant}{', store' if store else ''})"
            yield f"{name} requires {tool.input_schema.get('required', [])}"
            for parameter, schema in tool.input_schema["properties"].items():
                yield f"{name}: {parameter} {json.dumps(without_prose(schema), sort_keys=True)}"


def words_of_the_manual():
    """Those in its code spans and code blocks."""
    root = PINNED.parents[1]
    pages = [root / "README.md", *(page for page in root.glob("docs/*.md") if page.stem != "architecture")]
    code = re.findall(r"```.*?```|`[^`\n]+`", "\n".join(page.read_text() for page in pages), re.DOTALL)
    return set(re.findall(WORD, " ".join(code)))


def names_in(line):
    return set(re.findall(WORD, re.sub(r"( at \d+)?( = .*)?$|option ", "", line)))


def surface(folder):
    cli = cli_surface("flowcage", typer.main.get_command(app))
    shown = words_of_the_manual()
    lines = {line for line in (*python_surface(), *cli) if names_in(line) - REACHED_BY_ATTRIBUTE <= shown}
    # A model is shown the whole of each tool's schema.
    return sorted({*lines, *tool_surface(None), *tool_surface(folder / "runs.db")})


def test_the_public_surface_is_as_pinned(tmp_path):
    actual, pinned = set(surface(tmp_path)), set(PINNED.read_text().splitlines())
    assert pinned - actual == set(), "the manual showed these: keep them, or give the upgrade step in CHANGELOG.md"
    assert actual - pinned == set(), f"the manual shows these, so add them to {PINNED.name}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PINNED.write_text("\n".join(surface(Path(scratch))) + "\n")
