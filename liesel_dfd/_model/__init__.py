"""Losses and priors as parts of a Liesel graph."""
