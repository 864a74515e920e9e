"""The one way to a model: its address and key, its prices and limits, and `send`. Nothing here knows of children."""
