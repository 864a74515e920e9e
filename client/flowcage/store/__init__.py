"""The run store: a SQLite journal of runs, which several processes may share."""
