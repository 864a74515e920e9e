"""The sandboxes that a runner can run in. Each can start a runner, talk to it, kill it and say why it died."""
