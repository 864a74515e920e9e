"""Metrics for the queue, the pool, requests, retries and spend."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from flowcage.engine.measures import Counted, Measures
from flowcage.runs.client import Runs

# A script may choose a model's name, and each name is a series that a collector keeps for good.
_MOST_MODELS = 100
_COUNTERS: dict[Counted, tuple[str, str]] = {
    "requests": ("{request}", "Requests to a model, as they end"),
    "retries": ("{request}", "Requests that follow one which got no answer"),
    "tokens": ("{token}", "Tokens used"),
    "cost": ("USD", "What the tokens of a known price cost"),
}


class Metrics:
    """The instruments of one meter provider. It keeps only a gauge's first callback, so all its engines share these."""

    @staticmethod
    @cache
    def of(provider: MeterProvider) -> "Metrics":
        return Metrics(provider)

    def __init__(self, provider: MeterProvider) -> None:
        self._engines: WeakKeyDictionary[Measures, Runs | None] = WeakKeyDictionary()
        self._models: set[str] = set()
        meter = provider.get_meter("flowcage")
        self._counters = {name: meter.create_counter(f"flowcage.{name}", *about) for name, about in _COUNTERS.items()}
        for name, observe, unit, description in (
            ("queue.runs", self._runs, "{run}", "The store's runs that have not ended"),
            ("queue.wait", self._wait, "s", "For how long the first due run has waited for a worker"),
            ("pool.sandboxes", self._sandboxes, "{sandbox}", "The sandboxes of this process"),
            ("pool.waiting", self._waiting, "{run}", "Runs that wait for a sandbox"),
        ):
            meter.create_observable_gauge(f"flowcage.{name}", [observe], unit, description)

    def add(self, measures: Measures, runs: Runs | None) -> Callable[[], None]:
        """Measure an engine until the returned function is called."""
        self._engines[measures] = runs
        measures.counters.add(self._count)

        def remove() -> None:
            self._engines.pop(measures, None)
            measures.counters.discard(self._count)

        return remove

    def _count(self, what: Counted, amount: float, about: Mapping[str, str]) -> None:
        if len(self._models) < _MOST_MODELS:
            self._models.add(about["model"])
        model = about["model"] if about["model"] in self._models else "other"
        self._counters[what].add(amount, _attributes({**about, "model": model}))

    def _runs(self, options: CallbackOptions) -> Iterator[Observation]:
        runs: Counter[tuple[str, str]] = Counter()
        for scope, status, count, _ in self._depths():
            runs[scope, status] += count
        for (scope, status), count in runs.items():
            yield Observation(count, _attributes({"scope": scope, "status": status}))

    def _wait(self, options: CallbackOptions) -> Iterator[Observation]:
        waits: dict[str, float] = {}
        for scope, _, _, seconds in self._depths():
            waits[scope] = max(seconds, waits.get(scope, 0))
        return (Observation(seconds, _attributes({"scope": scope})) for scope, seconds in waits.items())

    def _sandboxes(self, options: CallbackOptions) -> Iterator[Observation]:
        states: Counter[str] = Counter()
        for found, _ in self._censuses():
            states.update(found)
        return (Observation(count, _attributes({"state": state})) for state, count in states.items())

    def _waiting(self, options: CallbackOptions) -> Iterator[Observation]:
        yield Observation(sum(waiting for _, waiting in self._censuses()))

    def _censuses(self) -> list[tuple[dict[str, int], int]]:
        return [pool.census() for measures in list(self._engines) if (pool := measures.pool)]

    def _depths(self) -> list[tuple[str, str, int, float]]:
        """Read the queues of the open engines' stores. A store that several engines share counts once."""
        stores = [runs for measures, runs in list(self._engines.items()) if runs and measures.pool]
        rows = {(runs.name, *row[:2]): row for runs in stores for row in runs.queue_depth()}
        return list(rows.values())


def _attributes(about: Mapping[str, str]) -> dict[str, str]:
    return {f"flowcage.{name}": value for name, value in about.items() if value}
