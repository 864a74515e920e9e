"""The page's views. They are built from the report's parts, and sent as trees that the browser never parses as HTML."""
