"""The read side of runs: what the terminal, the tool and the report show."""
