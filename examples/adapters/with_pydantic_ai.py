"""A pydantic-ai agent that can write and run workflows over the files of the current folder.

    pip install 'flowcage[models]'
    python examples/adapters/with_pydantic_ai.py MODEL "Use a workflow to summarise each file in docs/"

Needs Docker and OPENAI_API_KEY. OPENAI_BASE_URL selects any server with the chat completions API.
"""

import asyncio
import sys

from pydantic_ai import Agent

from flowcage import Engine, ModelProvider, WorkflowTool
from flowcage.tool.pydantic_ai import as_tools


async def main(model: str, task: str) -> None:
    async with Engine({"model": ModelProvider(f"openai-chat:{model}", workspace=".")}) as engine:
        tool = WorkflowTool(engine, about_agents="Agents can list, read and search the user's files.")
        parent = Agent(f"openai-chat:{model}", instructions=tool.usage_policy, tools=as_tools(tool))
        print((await parent.run(task)).output)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1], sys.argv[2]))
