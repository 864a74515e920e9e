"""Reading a project that may be a stranger's: its saved workflows, agent types, plugins and instructions."""
