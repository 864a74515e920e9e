"""The flags that several commands share, each declared once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Argument, Option

from flowcage.seam.errors import invalid

RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or the beginning of one.")]
AsJson = Annotated[bool, Option("--json", help="Answer in JSON.")]


def _flag(name: str, metavar: str | None, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=False)


@dataclass(frozen=True)
class Flags:
    """The flags of one command. All values are plain JSON, so that a run can store them for its resume."""

    model: Annotated[
        str | None, _flag("--model", "SPEC", "Children are this model, as in deepseek:NAME or openrouter:NAME.")
    ] = None
    base_url: Annotated[
        str | None, _flag("--base-url", "URL", "Reach the model at this OpenAI-compatible server or proxy.")
    ] = None
    api_key_env: Annotated[
        str | None, _flag("--api-key-env", "NAME", "The variable with the model's key. --base-url gets no other.")
    ] = None
    workspace: Annotated[
        str | None, _flag("--workspace", "DIR", "Let the model list, read and search this folder, or see --shell.")
    ] = None
    shell: Annotated[
        bool, _flag("--shell", None, "Children work with a shell in a private copy of --workspace, under bubblewrap.")
    ] = False
    shell_image: Annotated[
        str | None, _flag("--shell-image", "IMAGE", "As --shell, but in a container of this image.")
    ] = None
    agent: Annotated[
        str | None,
        _flag("--agent", "NAME", "Children are codex, claude, dsh or vibe, on --model, in a copy of --workspace."),
    ] = None
    agent_program: Annotated[
        str | None, _flag("--agent-program", "PATH", "Where that agent is, on this machine or in --shell-image.")
    ] = None
    agent_command: Annotated[
        str | None, _flag("--agent-command", "CMD", "Children are this command: prompt on stdin, reply on stdout.")
    ] = None
    acp_command: Annotated[
        str | None, _flag("--acp-command", "CMD", "Children are this Agent Client Protocol agent.")
    ] = None
    provider: Annotated[
        str | None, _flag("--provider", "NAME", "Children are this provider of flowcage.toml. Default: its first.")
    ] = None
    dry_run: Annotated[
        bool, _flag("--dry-run", None, "Children make up their replies. Nothing is paid for or stored.")
    ] = False
    fail_rate: Annotated[
        float | None, _flag("--fail-rate", "P", "With --dry-run: the chance that a child fails, from 0 to 1.")
    ] = None
    seed: Annotated[int | None, _flag("--seed", "N", "With --dry-run: picks other made-up replies.")] = None
    sandbox: Annotated[
        Literal["auto", "docker", "process", "kubernetes"] | None,
        _flag(
            "--sandbox",
            "KIND",
            "auto, docker, process or kubernetes. Default: flowcage.toml's, else auto (docker for servers).",
        ),
    ] = None
    max_total_agents: Annotated[
        int | None, _flag("--max-total-agents", "N", "The most agent() calls in a run. Default: 1000.")
    ] = None
    limit: Annotated[
        list[str] | None, _flag("--limit", "NAME=N", "Set any limit, as in memory_mb=128. May be repeated.")
    ] = None
    config: Annotated[
        str | None, _flag("--config", "FILE", "Trust this file's settings, and read no other flowcage.toml.")
    ] = None
    store: Annotated[
        str | None,
        _flag("--store", "PATH", "A file or postgresql:// URL. Default: $FLOWCAGE_STORE, or in your state folder."),
    ] = None
    no_store: Annotated[bool, _flag("--no-store", None, "Keep nothing. The run cannot be resumed.")] = False
    allow_loss: Annotated[
        bool, _flag("--allow-loss", None, "Exit with 0, not 3, if the run completes with a lost call or item.")
    ] = False
    fail_on_loss: Annotated[
        bool, _flag("--fail-on-loss", None, "Exit with 3 for that, as by default, though the run had --allow-loss.")
    ] = False

    def __post_init__(self) -> None:
        """Turn `--max-total-agents N` into `--limit max_total_agents=N`, which is all that other code reads."""
        if self.max_total_agents is None:
            return
        limits = self.limit or []
        if any(split_limit(setting)[0] == "max_total_agents" for setting in limits):
            raise invalid("--max-total-agents and --limit max_total_agents set the same limit; give only one")
        object.__setattr__(self, "limit", [*limits, f"max_total_agents={self.max_total_agents}"])
        object.__setattr__(self, "max_total_agents", None)

    def given(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {name: value for name, value in values.items() if value is not None and value is not False}


ALL = tuple(field.name for field in dataclasses.fields(Flags))
STORE = ("config", "store")
SANDBOX = ("sandbox", "limit", "config")
REAL_PROVIDERS = ("model", "agent", "agent_command", "acp_command", "provider")
PROVIDER_CHOICES = (*REAL_PROVIDERS, "agent_program", "dry_run")
MODEL_DETAILS = ("base_url", "api_key_env", "workspace")
LOSS = ("allow_loss", "fail_on_loss")
SHELL = ("shell", "shell_image")
DRY_RUN_DETAILS = ("fail_rate", "seed")


def all_but(*names: str) -> list[str]:
    return [name for name in ALL if name not in names]


def spelt(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_limit(setting: str) -> tuple[str, str]:
    """Split the `NAME=VALUE` of a `--limit`."""
    name, _, value = setting.partition("=")
    return name.strip().replace("-", "_"), value.strip()


def takes_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the shared flags `names`, as in `@takes_flags(*STORE)`. It gets them as `flags: Flags`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            shared = {name: values.pop(name) for name in names}
            command(flags=Flags(**shared), **values)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
        shared = [inspect.signature(Flags).parameters[name] for name in names]
        parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own, *shared)]
        # Typer reads a command's flags from these two.
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def refuse_idle_flags(flags: Flags) -> None:
    """Refuse flags that are empty, contradict each other or could have no effect."""
    given = flags.given()
    for name, value in given.items():
        # Most likely a shell variable that is not set.
        if value == "":
            raise invalid(f"{spelt(name)} is empty; give it a value, or leave it out")
    chosen = [name for name in REAL_PROVIDERS if name in given]
    # --model goes with any of the others, and --provider may name the model of an --agent.
    others = [name for name in chosen if name != "model"]
    if len(others) > 1 and others != ["agent", "provider"]:
        raise invalid(f"{' and '.join(map(spelt, others))} each choose what the children are; give only one")
    for name in DRY_RUN_DETAILS:
        if name in given and not flags.dry_run:
            raise invalid(f"{spelt(name)} has an effect only with --dry-run; add that, or leave it out")
    if flags.shell and flags.shell_image:
        raise invalid("--shell and --shell-image each choose a kind of workspace; give only one")
    if flags.allow_loss and flags.fail_on_loss:
        raise invalid("--allow-loss and --fail-on-loss contradict each other; give only one")
    if flags.store and flags.no_store:
        raise invalid("--store and --no-store contradict each other; give only one")
