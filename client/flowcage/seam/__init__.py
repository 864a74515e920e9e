"""The types, errors, limits and abstract engine that every layer shares. No I/O."""
