"""Faults of SGLang outside the indexer."""
