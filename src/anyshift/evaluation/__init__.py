"""Running a model over target images, and scoring it."""
