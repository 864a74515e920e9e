"""An agent of the OpenAI Agents SDK that can write and run workflows over the files of the current folder.

    pip install 'flowcage[models]' openai-agents
    python examples/adapters/with_openai_agents.py MODEL "Use a workflow to summarise each file in docs/"

Needs Docker and OPENAI_API_KEY. OPENAI_BASE_URL selects any server with the chat completions API.
"""

import asyncio
import sys

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner
from openai import AsyncOpenAI

from flowcage import Engine, ModelProvider, WorkflowTool
from flowcage.tool.openai_agents import as_tools


async def main(model: str, task: str) -> None:
    async with Engine({"model": ModelProvider(f"openai-chat:{model}", workspace=".")}) as engine:
        tool = WorkflowTool(engine, about_agents="Agents can list, read and search the user's files.")
        chat = OpenAIChatCompletionsModel(model, AsyncOpenAI())
        parent = Agent(name="parent", model=chat, instructions=tool.usage_policy, tools=as_tools(tool))
        # Traces would go to OpenAI, whichever server the model is on.
        print((await Runner.run(parent, task, run_config=RunConfig(tracing_disabled=True))).final_output)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1], sys.argv[2]))
