"""The replacement indexer: its mode, step and layers, and the public API. Nothing here imports an engine."""
