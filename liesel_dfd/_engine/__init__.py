"""Running chains on threads and devices."""
