"""Bayesian inference for discrete models with intractable normalising constants."""
