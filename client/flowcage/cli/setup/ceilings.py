"""`--max-cost`, and the ceiling that a server's runs, and `write`, get without it."""

from typing import TYPE_CHECKING

from typer import BadParameter

from flowcage.cli import output
from flowcage.seam.errors import WorkflowError, misconfigured

if TYPE_CHECKING:
    from flowcage.engine.engine import Engine

DEFAULT_DOLLARS = 10.0


def dollars_or_none(written: str) -> float | None:
    try:
        return None if written == "none" else float(written)
    except ValueError:
        raise BadParameter(f"{written!r} is neither a number, as in 2.50, nor none", param_hint="--max-cost") from None


def server_ceiling(written: str | None, engine: "Engine") -> float | None:
    """Choose the ceiling of a server's runs. Nobody watches them, so on a priced model they get one by default."""
    return ceiling_or_default(written, engine, "each run")


def ceiling_or_default(written: str | None, engine: "Engine", subject: str) -> float | None:
    """`subject` is what the ceiling holds for, in the note about a default one."""
    from flowcage.seam.routing import routed

    if written is not None:
        return dollars_or_none(written)
    provider = routed(next(iter(engine.providers)), engine.providers)
    if provider.has_prices is None:
        return None
    try:
        provider.check_prices()
    except WorkflowError as error:
        if provider.has_prices:
            raise misconfigured(f"runs get a ceiling by default, and {error}. Or give --max-cost none") from None
        output.note(f"warning: runs have no ceiling on their cost, since {error}", "yellow")
        return None
    output.note(
        f"{subject} may cost at most ${DEFAULT_DOLLARS:g}; --max-cost DOLLARS changes that, and `none` lifts it"
    )
    return DEFAULT_DOLLARS
