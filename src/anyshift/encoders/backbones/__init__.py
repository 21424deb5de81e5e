"""Feature extractors as stages, and where their weights come from."""
