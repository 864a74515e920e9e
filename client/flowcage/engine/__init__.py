"""The engine: a pool of sandboxes, and a dispatcher for each run."""
