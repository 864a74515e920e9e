"""What the model is asked, in order to write a script."""

from typing import Any

from flowcage.engine.engine import Engine
from flowcage.seam.text import as_json, clip
from flowcage.tool import WorkflowTool

_ARGS_SHOWN = 20_000
_PROMPT = """\
Write a workflow script for the task at the end. Do not carry out the task yourself, and change no file.
This is the guide to the tool that will run your script:

<guide>
{description}

The script: {rules}
</guide>

{about_args}
A person reads what the script returns. Before it is saved, it gets a dry run, in which each agent's reply is made up \
from its schema. So give a schema wherever the script looks into a reply, and give every loop a limit.

<task>
{task}
</task>

Reply with the whole script, beginning with its header, and with nothing else."""


def first_prompt(task: str, engine: Engine, about_agents: str, options: dict[str, Any]) -> str:
    """`options` are those with which the script will be started."""
    tool = WorkflowTool(engine, dialect="claude-code", about_agents=about_agents)
    about_args = "`args` will be undefined, so put what the task names into the script, or give `args` defaults."
    if "args" in options:
        about_args = f"`args` will be: {clip(as_json(options['args']), _ARGS_SHOWN)}"
    rules = tool.input_schema["properties"]["script"]["description"]
    return _PROMPT.format(description=tool.description, rules=rules, about_args=about_args, task=task)
