"""A command child for the gateway's tests. Its prompt is Python, and its reply is the JSON of the variable `result`."""

import http.client
import json
import os
import sys
from urllib.parse import urlsplit

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def body_for(path, text="hi", **fields):
    conversation = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": text}]}
    return {"model": "m", **conversation, **fields}


def start(path=CHAT, body=None, *, token=None, url=None, method="POST", headers=(), **fields):
    connection = http.client.HTTPConnection(urlsplit(url or os.environ["ANTHROPIC_BASE_URL"]).netloc)
    token = os.environ["OPENAI_API_KEY"] if token is None else token
    sent = {"x-api-key": token} if path == MESSAGES else {"authorization": f"Bearer {token}"}
    connection.request(method, path, body or json.dumps(body_for(path, **fields)), sent | dict(headers))
    return connection


def post(*arguments, **options):
    """The status and the body. The status is 0 if the answer broke off."""
    try:
        response = start(*arguments, **options).getresponse()
        return response.status, response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        return 0, type(error).__name__


def say(text):
    return json.loads(post(text=text)[1])["choices"][0]["message"]["content"]


if __name__ == "__main__":
    result = None
    exec(sys.stdin.read())
    print(json.dumps(result))
