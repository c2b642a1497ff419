"""Small models with real indexers, which the commands share."""
