"""Goose kernels, and the helpers that attach them."""
