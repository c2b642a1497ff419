"""Faults of vLLM outside the indexer."""
