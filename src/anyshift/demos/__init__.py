"""Self-contained examples."""
