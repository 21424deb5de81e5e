"""Train image classifiers that hold up under a shift you cannot name in advance."""
