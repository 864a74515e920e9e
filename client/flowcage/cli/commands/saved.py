"""`flowcage list`."""

from flowcage.cli import output


def list_saved() -> None:
    """List the workflows that `run NAME` finds from here."""
    from flowcage.cli.setup.inputs import named_workflows
    from flowcage.seam.text import one_line

    named = named_workflows()
    width = max(map(len, named))
    for name, path in sorted(named.items()):
        output.out(one_line(f"{name:{width}}  {path}", 8192))
