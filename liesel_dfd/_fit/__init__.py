"""`fit`: from a model to a finished, saved analysis."""
