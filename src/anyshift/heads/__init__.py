"""Arithmetic on arrays of features: linear heads, their fitting, rules and novelty."""
