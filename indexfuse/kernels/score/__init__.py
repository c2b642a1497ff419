"""Scores of query rows against the paged index cache."""
