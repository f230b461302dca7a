"""Matplotlib figures. Each takes `ax=None` and returns the axes."""
