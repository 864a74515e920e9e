"""One gRPC stream per run, carried over the sandbox's stdin and stdout."""
