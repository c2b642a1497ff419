"""`indexfuse verify`: run a model stock and with the plugin, and judge what the indexers did."""

# Set only by verify, for the engines that it starts. It names the folder of one run.
PROBE_VARIABLE = "_INDEXFUSE_PROBE"
