"""Files that a script may ask for by name, and the rule that keeps it inside their folders."""
