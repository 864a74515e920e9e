"""The inside of one run. `live.py` owns its lifetime, and `dispatcher.py` follows one call."""
