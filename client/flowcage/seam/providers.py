"""The base class of providers, and the adapter for those that are plain functions or objects."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from flowcage.seam.agents import AgentReply, AgentRequest, AgentType
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.workspace import Workspace


class StartedChild(Protocol):
    """A started child."""

    @property
    def id(self) -> str: ...

    def reply(self) -> Awaitable[AgentReply]: ...


class Provider:
    """What answers calls. A subclass overrides `__call__`, or `open` if it holds a resource for each child."""

    is_dry_run = False
    """Its replies are made up. It then also answers `ask()` in a run that cannot wait for a person."""
    can_check = False
    """Its children check an old reply by repeating its reads, through `request.transcript.to_check`."""
    can_go_on = True
    """If its children store turns, an interrupted one goes on from those, on the files as they were then."""
    has_threads = False
    """Its children can go on with the conversation of an earlier call, through `request.transcript.thread_so_far`."""
    reports_costs = False
    """It is known to report what each child costs, so under a ceiling many may run at once from the start."""
    program_mb = 0
    """If each child starts a program, what that is taken to need until it has been measured: see `Reporter.process`."""
    agent_types: Mapping[str, AgentType] = MappingProxyType({})
    """Those that the host has defined. One that names a `provider` is served by that."""

    @property
    def identity(self) -> str | None:
        """Where its prompts go. A stored run goes on only with the same; with `None`, its name in the engine counts."""
        return None

    @property
    def model_names(self) -> tuple[str, ...]:
        """What a script may give as `model`."""
        return ()

    @property
    def models(self) -> dict[str, str]:
        """The model behind each of `model_names`. A resume stops if one has changed."""
        return {}

    @property
    def folder(self) -> Path | None:
        """Where on the host its children read, in a run with no workspace."""
        return None

    def agent_type_digest(self, request: AgentRequest) -> str | None:
        """Of the definition of the request's agent type. A reply is reused only while it stays the same."""
        return None

    async def __call__(self, request: AgentRequest) -> AgentReply:
        raise NotImplementedError(f"{type(self).__name__} must override __call__ or open")

    def open(self, request: AgentRequest) -> AbstractAsyncContextManager[StartedChild]:
        """Entering starts a child. Leaving disposes it, however it ended."""
        return SingleReply(self, request)

    def for_run(self) -> AbstractAsyncContextManager["Provider"]:
        """Gives the provider for one run's calls, which may keep what they share.

        The engine enters it before the script begins, and leaves it after the children, also at a suspension.
        """
        return nullcontext(self)

    def serving(self, agent_type: str | None) -> "Provider":
        """The provider whose children answer the calls of that type."""
        return self

    def check_agent_type(self, name: str, agent_type: AgentType) -> None:
        """Raise before a run starts if it cannot serve this type, which the host has given to it."""

    def workspace_for(self, workspace: Workspace | None) -> Workspace | None:
        """A run's workspace, with what its children need there. It raises before the run starts if that will not do."""
        return workspace

    @property
    def has_prices(self) -> bool | None:
        """Whether it knows the price of any of its models, or `None` if it does not price its requests itself."""
        return None

    def check_prices(self) -> None:
        """Raise unless the cost of its requests can be bounded. A run with `max_cost` calls it before it starts."""

    def vet(self, request: AgentRequest) -> None:
        """Raise and warn as `open` would, with nothing started or contacted. A dry run calls it."""
        self.vet_thread(request.thread)

    def vet_thread(self, thread: str | None) -> None:
        if thread is not None and not (self.has_threads or self.is_dry_run):
            raise WorkflowError(
                ErrorCode.UNSUPPORTED_OPTION,
                "agent() option 'thread' needs a model or a coding agent, and this call's provider cannot go on with "
                "a conversation: use one of those, or leave the option out and put what the child needs in its prompt",
            )

    async def make_up_answer(self, text: str, schema: dict[str, Any] | None) -> Any:
        """The answer to an `ask()`. Only a dry run is asked for one."""
        raise NotImplementedError


class _HasOpen(Protocol):
    def open(self, request: AgentRequest) -> AbstractAsyncContextManager[StartedChild]: ...


ProviderLike = Provider | Callable[[AgentRequest], Awaitable[AgentReply]] | _HasOpen
"""What an engine takes as a provider."""


def as_provider(given: ProviderLike, name: str = "") -> Provider:
    if isinstance(given, Provider):
        return given
    if not (callable(given) or hasattr(given, "open")):
        raise invalid(f"the provider {name!r} must be an async function, or have open(request)")
    return _Adapter(given)


class SingleReply(AbstractAsyncContextManager["SingleReply"]):
    """A child that is one call of a function, so that there is nothing to start or to dispose."""

    def __init__(self, answer: Callable[[AgentRequest], Awaitable[AgentReply]], request: AgentRequest) -> None:
        self.id = f"{request.run_id}-{request.seq}"
        self.reply = partial(answer, request)

    async def __aexit__(self, *exc_info: object) -> None:
        pass


class _Adapter(Provider):
    """For an async function, or an object with `open` and perhaps some more of a provider's attributes."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self.open = getattr(given, "open", None) or partial(SingleReply, given)  # type: ignore[method-assign]
        self.reports_costs = hasattr(given, "check_prices")

    @property
    def identity(self) -> str | None:
        identity = getattr(self._given, "identity", None)
        return identity if isinstance(identity, str) else None

    @property
    def model_names(self) -> tuple[str, ...]:
        return tuple(getattr(self._given, "model_names", ()))

    def check_prices(self) -> None:
        if self.reports_costs:
            self._given.check_prices()
