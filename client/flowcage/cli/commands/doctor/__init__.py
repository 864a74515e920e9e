"""What `flowcage doctor` looks at."""

from flowcage.cli.commands.doctor.examination import examine

__all__ = ["examine"]
