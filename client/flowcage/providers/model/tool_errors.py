"""A tool's way of saying no."""


class ToolError(Exception):
    """A failure that the model caused and can correct. It is shown the message."""
