from tests.support.workspaces import bubblewrap, kind, project  # noqa: F401
