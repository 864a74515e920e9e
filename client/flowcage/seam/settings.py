"""Constructors whose arguments are declared once, in a dataclass that also gives the keys of flowcage.toml."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from pydantic import TypeAdapter, ValidationError

from flowcage.seam.errors import WorkflowError
from flowcage.seam.text import faults_text

P = ParamSpec("P")
S = TypeVar("S")

# Building a validator takes far longer than using it.
_validator_for = functools.cache(TypeAdapter[Any])


def with_parameters_of(
    source: Callable[P, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Shows the parameters of `source` as a method's own, to type checkers and to `help`."""

    def decorate(method: Any) -> Any:
        own, *_ = inspect.signature(method).parameters.values()
        method.__signature__ = inspect.Signature([own, *inspect.signature(source).parameters.values()])
        return method

    return decorate


def takes_settings(
    settings: Callable[P, S], error: Callable[[str], WorkflowError]
) -> Callable[[Callable[[Any, S], None]], Callable[Concatenate[Any, P], None]]:
    """Decorate an `__init__(self, settings)`, so that callers pass the fields of the dataclass `settings` instead.

    The values are validated against the fields' types, and a bad one raises `error`.
    """
    fields = inspect.signature(settings)

    def decorate(init: Callable[[Any, S], None]) -> Any:
        def validating_init(self: Any, *args: Any, **kwargs: Any) -> None:
            given = fields.bind(*args, **kwargs).arguments
            try:
                checked = _validator_for(settings).validate_python(given)
            except ValidationError as faults:
                raise error(f"{type(self).__name__}: {faults_text(faults.errors())}") from None
            init(self, checked)

        return with_parameters_of(settings)(validating_init)

    return decorate
