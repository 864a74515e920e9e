"""A child's requests to its model: how they ask for an answer, and how they change when a server refuses an option."""

import re
from dataclasses import replace
from typing import Any, cast

from pydantic_ai.messages import ModelRequest, ModelResponse, UserPromptPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from flowcage.models import responses, sizes
from flowcage.models.account import Account
from flowcage.models.breakpoints import Candidates
from flowcage.models.catalog import Upstream
from flowcage.models.errors import RequestError
from flowcage.models.output_limit import REFUSES_THE_NAME, OutputLimit
from flowcage.models.query import Query, can_stream
from flowcage.models.send import FEW_RETRIES, send
from flowcage.providers.capture import CAPTURE_TOOL, capture_tool
from flowcage.providers.model.context import Conversation
from flowcage.providers.model.failures import Streaks, final_error
from flowcage.providers.model.transcript import TurnLog
from flowcage.seam.agents import AgentFailed, AgentRequest
from flowcage.seam.keys import Redactor
from flowcage.seam.text import as_json

_WANTS_RESPONSES = re.compile(r"/responses\b|responses api|openairesponsesmodel")
_ABOUT_EFFORT = re.compile(r"effort|does not support thinking")
_ABOUT_FORCING = re.compile(r"tool.?choice|forc(es|ed|ing) tool")
_ABOUT_CACHING = re.compile(r"cache_control|prompt.cach")
_ABOUT_STREAMING = re.compile(r"\bstream")


class Requester:
    """Sends one child's requests.

    What it learns about the server stays with this child, so that one script's prompt cannot change another's requests.
    """

    def __init__(
        self,
        request: AgentRequest,
        upstream: Upstream,
        account: Account,
        parameters: ModelRequestParameters,
        breakpoints: Candidates | None,
        log: TurnLog,
        redactor: Redactor,
        streaks: Streaks,
    ) -> None:
        self._request = request
        self._upstream = upstream
        self._client = client = upstream.client
        self._account = account
        self._breakpoints = breakpoints
        self._log = log
        self._has_asked = False
        self._redactor = redactor
        self._streaks = streaks
        self._may_force_tool = True
        self._template = Query(
            model=client.model,
            messages=(),
            settings=client.settings_for(request.effort, request.warn),
            parameters=parameters,
            stream=can_stream(client.model),
            input_bound=sizes.InputBound(),
            output_limit=OutputLimit(client, request.effort),
            on_cut_off=log.note_cut_off,
        )
        # Writing to a cache costs more than plain input, so it pays only where more turns will follow.
        if parameters.function_tools or request.thread is not None:
            self._template.settings["cache"] = True

    async def ask(self, conversation: Conversation, *, is_last: bool) -> ModelResponse:
        """Gets the model's next reply.

        Raises `AgentFailed` or `WorkflowError`, or the `RequestError` of a garbled call, which the model can correct.
        """
        if not self._has_asked:
            self._has_asked = True
            if limit := self._log.request_state.get("cut_off_at"):
                self._template.output_limit.note_cut_off(limit)
            if self._breakpoints is not None:
                await self._choose_breakpoint(self._breakpoints, conversation)
        while True:
            try:
                response = await send(self._upstream, self._query(conversation, is_last), self._account)
            except RequestError as caught:
                error = caught.without_frames()
            else:
                self._streaks[self._client] = 0
                # A model with no address is the host's own function, which need not say.
                if response.provider_url and not responses.stated_ending(response):
                    name = self._client.endpoint.name
                    self._request.warn(f"{name} does not say why its replies end: one may be cut off")
                if not self._was_read_in_part(conversation, response):
                    return response
                if conversation.make_room(response):
                    continue
                reason = f"{self._client} read only part of the prompt, so its answer cannot be trusted"
                raise AgentFailed(reason, kind="token_limit")
            if error.cause == "garbled":
                raise error
            may_retry = conversation.make_room() if error.cause == "too_long" else self._adapt_to(error)
            if not may_retry:
                # Outside `except`, so that the original, which may quote the key, is not chained to ours.
                raise await final_error(error, self._client, self._redactor, self._streaks, self._probe)

    async def _choose_breakpoint(self, candidates: Candidates, conversation: Conversation) -> None:
        """Chooses the cache breakpoint, once: a later turn hits the cache only if it is marked in the same place."""
        template, settled = self._template, self._log.request_state
        opening = sum(map(len, sizes.opening_of(conversation.turns, template.parameters)))
        caches_turns = "cache" in template.settings
        if "breakpoint" not in settled:
            with self._request.report.waiting():
                settled["breakpoint"] = await candidates.choose(opening, is_opening_cached=caches_turns)
        chosen = settled["breakpoint"]
        caching: dict[str, Any] = {}
        if not caches_turns and chosen is not None:
            caching = {"cache": {"messages": False}}
        elif not caches_turns and self._client.writes_cache_unasked:
            caching = {"openai_prompt_cache_options": {"mode": "explicit"}}
        self._template = replace(template, settings=template.settings | cast(ModelSettings, caching), breakpoint=chosen)

    def _query(self, conversation: Conversation, is_last: bool) -> Query:
        query = replace(self._template, messages=conversation.messages())
        if is_last and self._may_force_tool and query.parameters.function_tools:
            # pydantic-ai still allows the tool for the answer.
            return replace(query, settings=query.settings | ModelSettings(tool_choice="none"))
        return query

    def _was_read_in_part(self, conversation: Conversation, response: ModelResponse) -> bool:
        if not (self._client.may_drop_messages and conversation.was_read_in_part(response)):
            return False
        self._request.warn(
            f"{self._client} read only part of a conversation, as Ollama does beyond its context length: "
            "raise that on the server (OLLAMA_CONTEXT_LENGTH), and set context_window to match"
        )
        return True

    def _adapt_to(self, error: RequestError) -> bool:
        """Changes the option that the server refused, and returns whether the request is worth repeating.

        Only trying can tell what a compatible server takes. Each option is changed at most once.
        """
        template, said = self._template, error.message.lower()
        has_changed_api = template.model is not self._client.model and _uses_responses(template)
        if error.cause == "not_found" and has_changed_api:
            error.cause, error.message = "needs_responses", f"this server lacks ({error.message})"
        if error.cause != "rejected":
            return False
        if _WANTS_RESPONSES.search(said) and not _uses_responses(template):
            if (over_responses := self._client.over_responses) is None:
                error.cause, error.message = "needs_responses", "its spec does not use"
                return False
            self._template = replace(template, model=over_responses, input_bound=sizes.InputBound())
        elif REFUSES_THE_NAME.search(said) and template.model is self._client.model and self._client.with_renamed_limit:
            self._template = replace(template, model=self._client.with_renamed_limit)
        elif _ABOUT_FORCING.search(said) and self._may_force_tool:
            self._may_force_tool = False
            self._template = replace(template, parameters=replace(template.parameters, allow_text_output=True))
        elif _ABOUT_EFFORT.search(said) and self._drop("thinking", "openai_reasoning_effort"):
            self._request.warn(f"effort '{self._request.effort}' has no effect: {self._client} rejects it")
        elif _ABOUT_CACHING.search(said) and self._drop("cache", "openai_prompt_cache_options"):
            self._template = replace(self._template, breakpoint=None)
        elif _ABOUT_STREAMING.search(said) and template.stream:
            self._template = replace(template, stream=False)
        elif self._request.meter.has_ceiling and not (template.output_limit.is_suspect or self._client.max_tokens):
            template.output_limit.is_suspect = True
            return True
        return self._template is not template

    def _drop(self, *names: str) -> bool:
        settings: dict[str, Any] = {name: value for name, value in self._template.settings.items() if name not in names}
        if len(settings) == len(self._template.settings):
            return False
        self._template = replace(self._template, settings=cast(ModelSettings, settings))
        return True

    async def _probe(self) -> ModelResponse:
        """Sends a request like the child's own, with nothing in it that a script wrote."""
        retries = min(self._upstream.settings.max_retries, FEW_RETRIES)
        while True:
            query = replace(
                self._template,
                messages=[ModelRequest([UserPromptPart("Reply with the word OK.")])],
                settings=self._client.base_settings(),
                parameters=_with_simplest_schema(self._template.parameters),
                breakpoint=None,
            )
            try:
                return await send(self._upstream, query, self._account, max_retries=retries)
            except RequestError as error:
                if not self._adapt_to(error):
                    raise


def _uses_responses(query: Query) -> bool:
    return "Responses" in type(query.model).__name__


def answer_instruction(schema: dict[str, Any], *, native: bool) -> str:
    if native:
        # A server that constrains decoding does not show the schema to the model.
        return f"Answer with one JSON object, and nothing else, that fits this schema: {as_json(schema)}"
    return (
        f"Give your answer by calling the {CAPTURE_TOOL} tool, once your work is done. "
        "Only that call counts as an answer: any other text is discarded."
    )


def answer_reminder(*, native: bool) -> str:
    if native:
        return "That was not JSON. Give your answer now, as one JSON object that fits the schema, and nothing else."
    return f"That was not a call to the {CAPTURE_TOOL} tool. Call it now, with your whole answer as its arguments."


def request_parameters(
    tools: list[ToolDefinition], schema: dict[str, Any] | None, *, native: bool
) -> ModelRequestParameters:
    """Offers `tools`, and asks for an answer that fits `schema`. pydantic-ai's output types would rewrite it."""
    if schema is None:
        return ModelRequestParameters(function_tools=tools)
    sent, description = capture_tool(schema)
    if native:
        output = OutputObjectDefinition(sent, name=CAPTURE_TOOL)
        return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)
    tool = ToolDefinition(
        name=CAPTURE_TOOL,
        description=description,
        parameters_json_schema=sent,
        strict=False,
        kind="output",
    )
    return ModelRequestParameters(
        function_tools=tools, output_mode="tool", output_tools=[tool], allow_text_output=False
    )


def _with_simplest_schema(asked: ModelRequestParameters) -> ModelRequestParameters:
    """Replaces the script's schema, if there is one, with a trivial one."""
    simplest = {"type": "object", "properties": {"word": {"type": "string"}}}
    schema = None if asked.output_mode == "text" else simplest
    plain = request_parameters(asked.function_tools, schema, native=asked.output_mode == "native")
    return replace(plain, allow_text_output=asked.allow_text_output)
