"""`flowcage dsh`."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flowcage.cli import output
from flowcage.cli.setup.flags import Flags, spelt, takes_flags
from flowcage.seam.errors import invalid, misconfigured

if TYPE_CHECKING:
    from flowcage.config import Config
    from flowcage.engine.engine import Engine
    from flowcage.seam.providers import ProviderLike

_FLAGS = ("sandbox", "limit", "config", "store", "no_store")
# dsh starts the process in the user's project, and -P keeps Python from importing anything from there.
_ENGINE = ("-P", "-c", "from flowcage.cli import main; main()", "dsh", "engine")
_SOCKET = 3
_DUMP_SECONDS = 120


@takes_flags(*_FLAGS)
def patch(
    flags: Flags,
    file: Annotated[Path, Argument(metavar="FILE", help="Where to write it.")],
    profile: Annotated[str, Option(metavar="NAME", help="The profile of dsh, such as web, headless, sdk or acp.")],
    dsh: Annotated[str, Option(metavar="CMD", help="The command that starts dsh, with any patches of yours.")] = "dsh",
) -> None:
    """Write the patch with which DeepSeek Harness runs its workflows in flowcage.

    The sandbox is docker unless you choose another.
    """
    import shlex

    from flowcage.dsh.patch import HEADER, make_patch

    _configure(flags)
    if file.exists() and not (file.is_file() and file.read_bytes().startswith(HEADER.partition(".")[0].encode())):
        raise invalid(f"{file} exists, and this command did not write it; name another file")
    words = _for_any_directory(flags)
    text = make_patch(_dump(dsh, profile), [sys.executable, *_ENGINE], words)
    file.write_text(text, encoding="utf-8")
    output.note(f"wrote {file}; use it with:")
    output.out(f"{dsh} {shlex.join(['--profile', profile, '--patch', str(file.absolute())])}")


@takes_flags(*_FLAGS)
def engine(flags: Flags) -> None:
    """Serve one run for the plugin that the patch loads."""
    import socket

    from flowcage.cli.setup.signals import run_interruptibly
    from flowcage.cli.setup.stores import store_for_new_runs
    from flowcage.dsh.run import serve_run
    from flowcage.engine.engine import Engine
    from flowcage.seam.spec import Launch
    from flowcage.store.run_store import RunStore

    def make_engine(providers: Mapping[str, "ProviderLike"], origin: Mapping[str, Any]) -> "Engine":
        config = _configure(flags)
        store = None
        address = store_for_new_runs(flags, config)
        if address is not None:
            store = RunStore(address, origin, launch=Launch("dsh", str(Path.cwd())))
        sandbox = config.sandbox.model_copy(update={"warm": 0}).build()
        return Engine(providers, limits=config.limits, sandbox=sandbox, store=store)

    try:
        connection = socket.socket(fileno=_SOCKET)
    except OSError:
        raise invalid("only dsh starts this command; `flowcage dsh patch` sets that up") from None
    connection.set_inheritable(False)
    run_interruptibly(serve_run(connection, make_engine))


def _configure(flags: Flags) -> "Config":
    from flowcage.cli.setup.settings import configure, refuse_auto

    refuse_auto(flags, "dsh's engine")
    config = configure(flags)
    if config.workspace.folder:
        raise misconfigured(
            "dsh's subagents work in dsh's own folder, so a [workspace] cannot hold them: "
            "give `flowcage dsh patch` a --config file without one"
        )
    return config


def _dump(dsh: str, profile: str) -> str:
    import shlex
    import subprocess

    try:
        command = [*shlex.split(dsh), "--profile", profile, "--dump-config"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DUMP_SECONDS)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise misconfigured(f"cannot run dsh; install it, or name it with --dsh: {error}") from None
    if done.returncode:
        said = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[:5])
        raise misconfigured(f"`{shlex.join(command)}` exited with {done.returncode}:\n{said}")
    return done.stdout.decode(errors="replace")


def _for_any_directory(flags: Flags) -> list[str]:
    """Spell out the flags with absolute paths, since dsh may start in any directory."""
    from flowcage.cli.setup.stores import STORE_VARIABLE, store_address
    from flowcage.runs import is_url

    if flags.store and is_url(flags.store):
        raise invalid(f"a store's URL would stand in the patch and in `ps`; give it to dsh in {STORE_VARIABLE}")
    given = {"config": flags.config, "store": flags.store and store_address(flags.store)}
    paths: dict[str, Any] = {name: Path(os.path.expanduser(path)).absolute() for name, path in given.items() if path}
    words = []
    for name, value in dataclasses.replace(flags, **paths).given().items():
        values = value if isinstance(value, list) else [value]
        words += [spelt(name) if one is True else f"{spelt(name)}={one}" for one in values]
    return words
