"""Refuse jobs that would not fit in memory, before they start."""

import psutil

_GB = 1e9


def memory_limit() -> float:
    """The bytes that one job may use: 80% of this computer's memory."""
    return 0.8 * psutil.virtual_memory().total


def require_memory(needed: float, job: str, remedy: str) -> None:
    """Raise a `ValueError` if `needed` bytes are more than the limit."""
    limit = memory_limit()
    if needed > limit:
        raise ValueError(
            f"{job} would need about {needed / _GB:,.0f} GB of memory, and the limit on this "
            f"computer is {limit / _GB:,.0f} GB. {remedy}"
        )
