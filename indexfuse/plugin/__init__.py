"""Entry points for the engines, and the command line."""
