"""The run store: a journal of runs in SQLite or PostgreSQL, which several processes may share."""
