"""The backend for many hosts. It needs the extra `postgres`."""
