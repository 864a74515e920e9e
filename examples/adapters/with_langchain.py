"""A LangChain agent that can write and run workflows over the files of the current folder.

    pip install 'flowcage[models]' langchain langchain-openai
    python examples/adapters/with_langchain.py MODEL "Use a workflow to summarise each file in docs/"

Needs Docker and OPENAI_API_KEY. OPENAI_BASE_URL selects any server with the chat completions API.
"""

import asyncio
import sys

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from flowcage import Engine, ModelProvider, WorkflowTool
from flowcage.tool.langchain import as_tools


async def main(model: str, task: str) -> None:
    async with Engine({"model": ModelProvider(f"openai-chat:{model}", workspace=".")}) as engine:
        tool = WorkflowTool(engine, about_agents="Agents can list, read and search the user's files.")
        parent = create_agent(ChatOpenAI(model=model), tools=as_tools(tool), system_prompt=tool.usage_policy)
        state = await parent.ainvoke({"messages": [{"role": "user", "content": task}]})
        print(state["messages"][-1].text)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1], sys.argv[2]))
