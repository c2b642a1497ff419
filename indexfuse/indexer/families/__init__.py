"""Each family's front, and its module for use without an engine."""
