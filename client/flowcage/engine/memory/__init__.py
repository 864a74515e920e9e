"""Keeps an engine within the memory that its process may use."""
