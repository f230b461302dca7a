"""Minima of losses and modes of posteriors."""
