"""The scripted server's streams, which parent agents in other tests rely on, as the vendors' own clients read them."""

import anthropic
import openai

from flowcage.testing.model_server import Call, ModelServer, Reply

REPLY = Reply("héllo", [Call("look", {"path": "a.py"})], usage=(7, 3))
ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}


def test_streamed_chat_completion():
    with (
        ModelServer(lambda request: REPLY) as server,
        openai.OpenAI(base_url=server.url, api_key="dummy") as client,
        client.chat.completions.stream(**ASK) as stream,
    ):
        whole = stream.get_final_completion()
    message = whole.choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("héllo", '{"path": "a.py"}')
    assert whole.usage.completion_tokens == 3


def test_streamed_anthropic_message():
    with (
        ModelServer(lambda request: REPLY) as server,
        anthropic.Anthropic(base_url=server.origin, api_key="dummy") as client,
        client.messages.stream(**ASK) as stream,
    ):
        whole = stream.get_final_message()
    assert (whole.content[0].text, whole.content[1].input) == ("héllo", {"path": "a.py"})
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (7, 3)
