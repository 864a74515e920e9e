"""From a command line and its surroundings to what a command works with."""
