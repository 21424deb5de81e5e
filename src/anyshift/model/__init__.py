"""A model, which is its encoders and its sites: how it answers, and how it is stored."""
