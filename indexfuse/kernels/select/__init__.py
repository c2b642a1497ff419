"""Exact top-k in position order, from a matrix of scores or straight after scoring."""
