"""Messages generated from protos/runner.proto by protos/generate.py."""
