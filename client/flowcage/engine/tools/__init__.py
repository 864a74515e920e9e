"""What answers `tools.NAME()`. It loads only for a host that has listed tools."""
