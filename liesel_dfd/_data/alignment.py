"""Matching the rows of covariates to those of the data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .encode import Encoded


def aligned(table: Any, what: str, data: Any, count: int) -> Any:
    """The rows of covariates or offsets that belong to the observations."""
    table = pd.DataFrame(table) if isinstance(table, Mapping) else table
    frames = all(isinstance(t, pd.DataFrame | pd.Series) for t in (table, data))
    if frames and not table.index.equals(data.index) and set(table.index) == set(data.index):
        raise ValueError(
            f"The {what} and the data have the same row labels in different orders. Sort them "
            "alike, for example with .loc[data.index]."
        )
    if isinstance(data, Encoded) and len(table) == count + data.dropped:
        return table.iloc[data.rows] if hasattr(table, "iloc") else np.asarray(table)[data.rows]
    if len(table) != count:
        raise ValueError(
            f"The {what} have {len(table)} rows, but the data have {count}. Give one for each."
        )
    return table
