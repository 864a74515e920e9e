"""A stored run as one self-contained HTML page."""
