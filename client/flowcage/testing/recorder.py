"""A listener that keeps what it hears."""

import asyncio
from typing import Any, get_args

from flowcage.seam.events import AgentEndEvent, AgentStartEvent, Event, UnknownEvent

_TYPES = [kind.model_fields["type"].default for kind in get_args(Event) if kind is not UnknownEvent]


class EventRecorder:
    """A listener that keeps every event. Its methods take a type as `"workflow/log"` or as `"log"`."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._waiters: list[asyncio.Future[None]] = []

    def __call__(self, event: Event) -> None:
        self.events.append(event)
        while self._waiters:
            waiter = self._waiters.pop()
            if not waiter.done():
                waiter.set_result(None)

    def of(self, type: str, **fields: Any) -> list[Any]:
        """List the events of this type whose fields have these values."""
        wanted = "workflow/" + type.removeprefix("workflow/")
        if wanted not in _TYPES:
            raise ValueError(f"no event has the type {type!r}; there are: {', '.join(_TYPES)}")
        return [
            event
            for event in self.events
            if event.type == wanted and all(getattr(event, name) == value for name, value in fields.items())
        ]

    async def wait_for(self, type: str, *, count: int = 1, **fields: Any) -> Any:
        """Wait until there are `count` such events, past ones included, and return the last of them."""
        while len(self.of(type, **fields)) < count:
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]
        return self.of(type, **fields)[count - 1]

    def assert_paired(self) -> None:
        """Assert that every run began and ended once, and that every child that started has ended once."""
        running: dict[str, set[int]] = {}
        for event in self.events:
            run_id = event.run.id
            if (event.type == "workflow/start") == (run_id in running):
                raise AssertionError(f"{event.type} came out of turn in run {run_id}")
            children = running.setdefault(run_id, set())
            if isinstance(event, AgentStartEvent | AgentEndEvent):
                if (event.type == "workflow/agent-start") == (event.seq in children):
                    raise AssertionError(f"{event.type} of child {event.seq} came out of turn in run {run_id}")
                children ^= {event.seq}
            elif event.type == "workflow/end" and running.pop(run_id):
                raise AssertionError(f"run {run_id} ended before its children {sorted(children)}")
        if running:
            raise AssertionError(f"these runs have not ended: {', '.join(running)}")
