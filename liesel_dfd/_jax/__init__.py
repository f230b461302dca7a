"""JAX plumbing that knows nothing of statistics."""
