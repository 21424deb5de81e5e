"""Classifiers, each of which is `features(x)` and one linear `head` on a backbone."""
