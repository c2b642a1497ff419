"""`indexfuse doctor`: whether the plugin would work here, without starting an engine."""
