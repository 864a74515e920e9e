"""A claim for each run, and a pod for each view. Importing this does not import the `kubernetes` extra."""
