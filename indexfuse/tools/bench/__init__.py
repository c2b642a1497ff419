"""`indexfuse bench`: time the kernels beside the installed engine's, in one process."""
