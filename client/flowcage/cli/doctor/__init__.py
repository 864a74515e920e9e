"""What `flowcage doctor` looks at."""

from flowcage.cli.doctor.examination import examine

__all__ = ["examine"]
