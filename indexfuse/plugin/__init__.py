"""Entry points for the engines, what happens while they start, and each worker's report."""
