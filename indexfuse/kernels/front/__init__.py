"""DSA's front: both projections, then the encoding of queries and keys."""
