"""The limit on output that a request carries under a ceiling, or to an API that insists on one.

A limit that the host did not set must never decide a result. So it rises when it cuts a reply off, and falls when a
server refuses it.
"""

import re

from flowcage.models.clients import ModelClient
from flowcage.models.errors import RequestError
from flowcage.seam.agents import Effort

_FIRST = 8192
_FIRST_WITH_REASONING = 32_768
# Beneath this, pydantic-ai would shrink the budget for thinking that it gives Anthropic's older models.
_FIRST_WITH_THE_MOST_EFFORT = 36_864
_USUAL_MAXIMUM = 131_072
# With room for fewer tokens, a request is not worth its input.
_LEAST = 256
# Anthropic's smallest budget for thinking is 1,024 tokens, and the limit must be above it.
_LEAST_WITH_REASONING = 2048
# The Responses API takes no lower limit.
_LOWEST = 16
# A server whose numbers have twice led to another refusal is counting in some other way.
_TRUSTED_REFUSALS = 2
_CLOSE_ENOUGH = 1.01

_ABOUT_THE_LIMIT = re.compile(
    r"max.{0,12}tokens|(in|for) the (completion|output)|or completion|(output|completion) tokens"
    r"|tokens per minute|limit:? [0-9]+, requested"
)
_ABOUT_THE_INPUT = re.compile(r"(prompt|input) (is )?too long|input (exceeds|length|token count)|messages resulted in")
REFUSES_THE_NAME = re.compile(
    r"(unsupported|unrecognized|unknown) (request )?(parameter|argument|field).{0,20}max_\w*tokens"
    r"|max_\w*tokens.{0,60}(not supported|not permitted)"
)
_TOO_LOW = re.compile(r"greater than .{0,12}budget|below minimum")
# How servers state their limit (`room`), and how much of it the request takes (`input` or `total`).
_ROOM = [
    re.compile(pattern.replace("#", "[0-9]{1,9}"))
    for pattern in (
        r"(?P<input>#) \+ # > (?P<room>#)",
        r"(context length is|limit:?) (?P<room>#)\b.*?requested:? (a total of |about |~)?(?P<total>#)\b(?! output)",
        r"context length is (?P<room>#)\b.*?(has|contains) (?P<input>#) input tokens",
        r"<= (?P<room>#)\. given: (?P<input>#)",
        r"(at most |less than or equal to `?|\[1, ?|[0-9] > )(?P<room>#)",
    )
]


class OutputLimit:
    """One conversation's range of limits. The meter picks from `least` to `most`, by the money that is left."""

    def __init__(self, client: ModelClient, effort: Effort | None) -> None:
        reasons = bool(effort) or client.reasons_unasked
        first = _FIRST_WITH_REASONING if reasons else _FIRST
        first = _FIRST_WITH_THE_MOST_EFFORT if effort in ("xhigh", "max") else first
        known = client.max_tokens or client.most_output_tokens
        self.unlimited = known or _USUAL_MAXIMUM
        """How long a reply is taken to be at most, if its request carries no limit of ours."""
        self._is_ours = client.max_tokens is None and not any("max_tokens" in body for body in client.extra_bodies)
        self.is_suspect = False
        """Whether the limit is taken to be why a request is rejected, since nothing else explains it."""
        self._has_stated_maximum = False
        self._maximum = known or max(_USUAL_MAXIMUM, client.context_window or 0)
        self._usual = client.max_tokens or min(self._maximum, first)
        self._least = _LEAST_WITH_REASONING if reasons else _LEAST
        self.begin_request()

    def begin_request(self) -> None:
        """Resets the range, since a limit that was refused with one prompt may be fine with the next."""
        self.most = self._usual
        self._highest = self._maximum
        self._cut_off_at = self._refusals = 0

    @property
    def least(self) -> int:
        return min(self._least, self.most)

    @property
    def without_a_ceiling(self) -> int | None:
        """The limit in a run with no ceiling. `None` leaves it to the library, until the server refuses that."""
        return self.most if self._refusals else self._maximum if self._has_stated_maximum else None

    def note_reply(self, output_tokens: int) -> None:
        """Keeps room for another reply as long as this one, since a reply that is cut off is paid for in vain."""
        self._least = max(self._least, output_tokens)

    def note_cut_off(self, limit: int) -> None:
        """A reply was longer than `limit`, so later requests start above that."""
        if limit >= self._usual:
            self._usual = min(self._maximum, 4 * limit)
        self._least = max(self._least, 2 * limit)

    def adapt(self, error: RequestError, limit: int, output_tokens: int | None, *, has_ceiling: bool) -> bool:
        """Narrows the range after a request with `limit` has failed, and returns whether to try again."""
        if error.cause == "cut_off":
            return self._raise(limit, limit if output_tokens is None else output_tokens)
        said = error.message[:2000].lower()
        if _TOO_LOW.search(said):
            self._least = max(self._least, 2 * limit)
            return limit < self.most
        # A refusal is free, so one that does not say whether the limit is at error is tried with a lower one.
        is_vague = self.is_suspect if error.cause == "rejected" else not _ABOUT_THE_INPUT.search(said)
        is_about_size = error.cause in ("rejected", "too_long") and (
            _ABOUT_THE_LIMIT.search(said) or (has_ceiling and is_vague)
        )
        if self._is_ours and is_about_size and not REFUSES_THE_NAME.search(said):
            if self._lower(limit, said):
                return True
            if self._cut_off_at:
                # The prompt fits, and the reply does not. That is what a request with no limit would have found.
                error.cause = "cut_off"
        return False

    def _raise(self, limit: int, written: int) -> bool:
        self._cut_off_at = limit
        if limit >= self.most:
            # A reply that ends well short of the limit has met one of the server's own.
            if written < limit / 2 or limit * _CLOSE_ENOUGH >= self._highest:
                return False
            self.most = min(self._highest, 4 * limit)
        self.note_cut_off(limit)
        return True

    def _lower(self, limit: int, said: str) -> bool:
        self._refusals += 1
        found = next(filter(None, (pattern.search(said) for pattern in _ROOM)), None)
        numbers = {name: int(number) for name, number in found.groupdict().items()} if found else {}
        room = numbers.get("room", limit) - numbers.get("input", numbers.get("total", limit) - limit)
        if room < limit and self._refusals <= _TRUSTED_REFUSALS:
            self.most = self._highest = room
            if numbers.keys() == {"room"} and room >= _LOWEST:
                self._maximum, self._usual, self._has_stated_maximum = room, min(room, self._usual), True
        else:
            in_larger_steps = self._refusals > _TRUSTED_REFUSALS + 1 and not self._cut_off_at
            self.most, self._highest = (self._cut_off_at + limit) // (4 if in_larger_steps else 2), limit - 1
        return self.most >= max(_LOWEST, self._cut_off_at * _CLOSE_ENOUGH)


class WholeLimit(OutputLimit):
    """The limit of one forwarded request. It is never lowered to fit the money: the request waits until it fits.

    `asked` is the program's own limit. `least` is what its earlier replies have needed. It `reasons` if its call asks
    for a high effort.
    """

    def __init__(self, client: ModelClient, asked: int | None, least: int, *, reasons: bool, has_ceiling: bool) -> None:
        super().__init__(client, None)
        # An agent's turns are mostly short, and what a whole limit reserves cannot be spent by anyone.
        self._usual = client.max_tokens or (_FIRST_WITH_REASONING if reasons or not has_ceiling else _FIRST)
        if asked is not None:
            self._maximum = min(asked, client.max_tokens or client.most_output_tokens or asked)
            # A higher one only names the model's maximum, and to reserve for that would hold up every sibling.
            if asked <= _FIRST_WITH_REASONING or not has_ceiling:
                self._usual = asked
        self._usual = min(self._maximum, max(self._usual, least))
        self.begin_request()

    @property
    def least(self) -> int:
        return self.most

    @property
    def without_a_ceiling(self) -> int:
        return self.most

    def can_rise(self, limit: int) -> bool:
        return limit * _CLOSE_ENOUGH < self._highest
