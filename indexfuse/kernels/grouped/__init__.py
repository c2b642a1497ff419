"""The fronts of V4 and QSA, which pool each key from a group of tokens."""
