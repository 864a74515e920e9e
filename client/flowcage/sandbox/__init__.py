"""Places to run one runner: start it, talk to it, kill it, and say why it died."""
