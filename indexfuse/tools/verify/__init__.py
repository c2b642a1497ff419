"""`indexfuse verify`: run a model stock and with the plugin, and judge what the indexers did."""
