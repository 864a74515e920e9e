"""The way from a child's own program to a model: the host adds the key, and meters each request."""
