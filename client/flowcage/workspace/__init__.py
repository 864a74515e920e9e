"""A private copy of a folder for each run, with a shell in it, and the way its changes come back."""
