"""The inside of one run. `live.py` owns its lifetime, and `run_call` in `dispatcher.py` is the life of a call."""
