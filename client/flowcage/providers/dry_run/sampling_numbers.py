"""Made-up numbers within a schema's bounds."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from random import Random
from typing import Any

_USUAL_STEPS = 100


def bounded_number(parts: Sequence[dict[str, Any]], random: Random, *, integer: bool) -> int | float | None:
    """A number that all of `parts` allow, and small if it may be. `None` if there is none."""
    lower = list(_bounds(parts, "minimum", "exclusiveMinimum"))
    upper = list(_bounds(parts, "maximum", "exclusiveMaximum"))
    steps = [_exact(part["multipleOf"]) for part in parts if "multipleOf" in part] + [Fraction(1)] * integer
    if steps:
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    else:
        step = _decimal_step([bound for bound, _ in lower], [bound for bound, _ in upper])

    first = max((bound // step + 1 if strict else -(-bound // step) for bound, strict in lower), default=None)
    last = min((-(-bound // step) - 1 if strict else bound // step for bound, strict in upper), default=None)
    if first is not None and last is not None and first > last:
        return None
    start = 0 if last is None or last > 0 else last - _USUAL_STEPS
    start = start if first is None else max(start, first)
    value = step * random.randint(start, start + _USUAL_STEPS if last is None else min(last, start + _USUAL_STEPS))
    try:
        approximation = float(value)
    except OverflowError:
        return None
    return int(value) if value.denominator == 1 else approximation


def _bounds(parts: Sequence[dict[str, Any]], inclusive: str, exclusive: str) -> Iterator[tuple[Fraction, bool]]:
    for part in parts:
        # In draft 4 the exclusive keyword is a flag on the inclusive one.
        if inclusive in part:
            yield _exact(part[inclusive]), part.get(exclusive) is True
        if not isinstance(part.get(exclusive, False), bool):
            yield _exact(part[exclusive]), True


def _decimal_step(lower: list[Fraction], upper: list[Fraction]) -> Fraction:
    """A power of ten that divides the range into ten to a hundred steps, so that scores cover all of it."""
    if not (lower and upper):
        return Fraction(1, 10)
    span = min(upper) - max(lower)
    if span <= 0:
        return abs(max(lower)) or Fraction(1)
    digits = math.log10(span.numerator) - math.log10(span.denominator)
    return Fraction(10) ** min(0, math.ceil(digits) - 2)


def _exact(number: int | float) -> Fraction:
    """0.1 as one tenth, not as the float nearest to it."""
    return Fraction(repr(number))
