"""The parts of `flowcage write`."""
