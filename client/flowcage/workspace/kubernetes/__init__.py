"""A pod for each run's workspace. Importing this does not import the `kubernetes` extra; making a workspace does."""
