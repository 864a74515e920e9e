"""The table of commands, and the one place where an error becomes a message.

`flowcage --help` imports every module named here. So those modules import slow packages (pydantic, asyncio, rich and
the engine) inside their commands.
"""

import io
import sys
from typing import Annotated

import typer

from flowcage.cli import output
from flowcage.cli.commands import (
    changes,
    check,
    dsh,
    init,
    mcp,
    run,
    runs,
    sandbox,
    saved,
    serve,
    steering,
    types,
    watch,
    worker,
    write,
)

app = typer.Typer(
    name="flowcage",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(run.run)
app.command()(run.resume)
app.command()(runs.runs)
app.command()(runs.show)
app.command()(watch.watch)
app.command()(steering.answer)
app.command()(steering.pause)
app.command()(steering.unpause)
app.command()(steering.stop_child)
app.command()(steering.restart_child)
app.command()(runs.cancel)
app.command()(runs.rm)
app.command("copy-store")(runs.copy_store)
app.command()(runs.report)
app.command()(changes.diff)
app.command()(changes.apply)
app.command()(changes.fetch)
app.command()(worker.worker)
app.command()(serve.serve)
app.command()(mcp.mcp)
app.command()(write.write)
app.command()(check.check)
app.command("list")(saved.list_saved)
app.command()(types.types)
app.command()(init.init)
app.command()(sandbox.doctor)
app.command()(sandbox.prune)

image = typer.Typer(help="Build the runner's image.", no_args_is_help=True, rich_markup_mode=None)
image.command("build")(sandbox.build_image)
app.add_typer(image, name="image")

harness = typer.Typer(help="Be DeepSeek Harness's workflow engine.", no_args_is_help=True, rich_markup_mode=None)
harness.command()(dsh.patch)
harness.command(hidden=True)(dsh.engine)
app.add_typer(harness, name="dsh")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.out(f"flowcage {version('flowcage')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run untrusted JavaScript agent workflows in a locked Deno container."""
    output.show_logs()


def main() -> None:
    from flowcage.seam.errors import WorkflowError

    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="flowcage")
    except WorkflowError as error:
        output.error(error.message, error.code)
        sys.exit(output.NOT_STARTED)
    except OSError as error:
        # An example is an unreadable folder of workflows. A missing file with no name is the working directory.
        vanished = isinstance(error, FileNotFoundError) and error.filename is None
        output.error("the working directory no longer exists; change to one that does" if vanished else str(error))
        sys.exit(output.NOT_STARTED)
