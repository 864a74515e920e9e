"""Built-in providers: a model, a host command, an ACP agent, and a dry run."""
