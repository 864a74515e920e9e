"""Keeps the files of a run in step with its calls. It is loaded only for a run that has a workspace."""
