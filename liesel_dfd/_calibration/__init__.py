"""Giving a loss the spread that its estimator has."""
