"""The provider whose children cost nothing: each reply is made up from the call's schema."""

import copy
import hashlib
import json
import os
from collections import Counter
from contextlib import AbstractAsyncContextManager, nullcontext
from random import Random
from typing import Any

from flowcage.providers.agent_types import AgentTypes, apply_agent_type, check_agent_types
from flowcage.providers.checks import existing_folder
from flowcage.providers.dry_run.least_cost import LeastCost, least_cost_of
from flowcage.providers.dry_run.sampling import Unsatisfied, sample
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Usage
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.providers import Provider
from flowcage.seam.spending import Quote
from flowcage.seam.text import default_label, well_formed

# About what a short real child writes, so that a loop on the budget ends after a likely number of calls.
_OUTPUT_TOKENS = (500, 2000)
_CHARACTERS_PER_TOKEN = 4
MADE_UP = "this is a dry run: its replies are made up, and no model gave them"


class DryRunProvider(Provider):
    """Exercises a script with no model. About `fail_rate` of the children fail, and give the script `null`.

    A reply depends on `seed`, on the call, and on how often its run has already made the very same call. With `like`,
    a call is refused or warned of as it would be by that provider, which is not started or contacted.

    Its replies report no cost. `flowcage.forecast.make_forecast` says what a real run would cost.
    """

    is_dry_run = reports_costs = True

    def __init__(
        self,
        *,
        seed: int = 0,
        fail_rate: float = 0.0,
        cwd: str | os.PathLike[str] | None = None,
        agent_types: AgentTypes | None = None,
        like: Provider | None = None,
    ) -> None:
        if not (like is None or isinstance(like, Provider)):
            raise misconfigured("like must be a Provider, such as a ModelProvider, CommandProvider or AcpProvider")
        if like is not None and (cwd is not None or agent_types is not None):
            raise misconfigured("like has its own folder and agent types: leave out cwd and agent_types")
        self._like = like
        self.priced_like = like
        """The provider whose prices `least_cost` uses."""
        self.least_cost = LeastCost()
        """Of the run that began last."""
        if type(seed) is not int:
            raise misconfigured(f"seed must be an integer, not {seed!r}")
        if type(fail_rate) not in (int, float) or not 0 <= fail_rate <= 1:
            raise misconfigured(f"fail_rate must be a number from 0 to 1, not {fail_rate!r}")
        self._seed = seed
        self._fail_rate = fail_rate
        self._cwd = existing_folder(cwd)
        self._agent_types = check_agent_types(agent_types)
        self._repeats: Counter[tuple[str, bytes]] = Counter()
        """How often each call was made. The run's id is in the key for callers that do not use `for_run`."""

    def for_run(self) -> AbstractAsyncContextManager[Provider]:
        """Give a copy that counts repeated calls afresh, and forgets them with the run."""
        self.least_cost = LeastCost()
        provider = copy.copy(self)
        provider._repeats = Counter()
        return nullcontext(provider)

    def check_prices(self) -> None:
        """Refuse a run with `max_cost` if `like` would."""
        if self._like is not None:
            self._like.check_prices()

    async def __call__(self, request: AgentRequest) -> AgentReply:
        request.warn(MADE_UP)
        isolation = request.isolation
        if self._like is None:
            isolation = apply_agent_type(request, self._agent_types, self._cwd)[0].isolation
        else:
            self._like.vet(request)
        if isolation and request.workspace is None:
            request.warn("a dry run creates no worktrees")
        self.least_cost.add(least_cost_of(request, self.priced_like))
        random = self._random_for(request)
        read = 1 + len(request.prompt) // _CHARACTERS_PER_TOKEN
        usage = Usage(input_tokens=read, output_tokens=random.randint(*_OUTPUT_TOKENS))
        if request.meter.has_ceiling:
            # A child that neither reserves nor reports a cost would end a run that has a ceiling.
            (await request.meter.reserve(Quote(model=request.model or "", input_cost=0, output_price=0))).settle(usage)
        if random.random() < self._fail_rate:
            raise AgentFailed(f"failed on purpose, at the dry run's fail rate of {self._fail_rate}", usage=usage)
        if request.schema is None:
            subject = default_label(well_formed(request.prompt))
            return AgentReply(text=f"Dry-run reply {random.getrandbits(24):06x} to: {subject}", usage=usage)
        try:
            return AgentReply(structured=await sample(request.schema, random), usage=usage)
        except Unsatisfied as error:
            reason = f"the dry run found no value for the schema at {error}"
            raise AgentFailed(reason, kind="invalid_output", usage=usage) from None

    async def make_up_answer(self, text: str, schema: dict[str, Any] | None) -> Any:
        # Only an object can be sampled. A script that asks for text mostly waits for a yes.
        holder = {"type": "object", "properties": {"it": schema or {"enum": ["yes", "no"]}}, "required": ["it"]}
        try:
            return (await sample(holder, self._random_for(AgentRequest(prompt=text, schema=holder))))["it"]
        except Unsatisfied as error:
            reason = f"ask(): the dry run found no answer that fits the schema, at {error}"
            raise WorkflowError(ErrorCode.UNSUPPORTED_SCHEMA, reason) from None

    def _random_for(self, request: AgentRequest) -> Random:
        """A generator that is seeded by the call, and by how often it has been made."""
        # `seq` and the phase are left out: both depend on which sibling finished first.
        options = [request.label, request.provider, request.model, request.effort, request.agent_type]
        call = hashlib.sha256(json.dumps([self._seed, request.prompt, request.schema, options]).encode()).digest()
        self._repeats[request.run_id, call] += 1
        return Random(call + self._repeats[request.run_id, call].to_bytes(8))
