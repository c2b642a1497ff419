"""The replacement indexer module, its spec and its weight loading. Nothing here imports an engine."""
