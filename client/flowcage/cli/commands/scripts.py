"""`flowcage list` and `types`: commands that help to write scripts, and run none."""

from flowcage.cli import output


def list_saved() -> None:
    """List the workflows that `run NAME` finds from here."""
    from flowcage.cli.setup.inputs import named_workflows
    from flowcage.seam.text import one_line

    named = named_workflows()
    width = max(map(len, named))
    for name, path in sorted(named.items()):
        output.out(one_line(f"{name:{width}}  {path}", 8192))


def types() -> None:
    """Print TypeScript declarations of the hooks, for an editor."""
    from importlib.resources import files

    output.out(files("flowcage.project").joinpath("hooks.d.ts").read_text(encoding="utf-8").rstrip("\n"))
