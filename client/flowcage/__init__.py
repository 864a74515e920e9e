"""Run untrusted, model-written JavaScript agent workflows in a locked Deno container."""
