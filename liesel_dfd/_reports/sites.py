"""What users say about the sites of a network: a value for each, or their communities."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data.columns import preview


def by_site(given: Any, sites: Sequence[str], option: str) -> list[Any]:
    """Each site's entry in a mapping or a series, or None if it has none."""
    if not isinstance(given, Mapping | pd.Series):
        raise TypeError(
            f"`{option}` must be a dict or a series by the sites' names, such as {sites[0]!r}, "
            f"but got {type(given).__name__}."
        )
    entries = {str(name).strip(): value for name, value in given.items()}
    if len(entries) < len(given):
        raise ValueError(f"`{option}` names a site twice. Give each site one entry.")
    # The site TP53[WT] is also known by its column's name.
    keys = [site if site in entries else site.rsplit("[", 1)[0] for site in sites]
    lacking = [site for site, key in zip(sites, keys, strict=True) if key not in entries]
    # Spare entries are harmless, as in a code book, unless one may be a misspelling.
    if lacking and (unknown := [name for name in entries if name not in keys]):
        raise ValueError(
            f"`{option}` names {preview(unknown)}, which the network does not have, and leaves "
            f"out {preview(lacking)}. Use the names of the columns."
        )
    return [entries.get(key) for key in keys]


class Communities(NamedTuple):
    """The names of sets of sites, and each site's number among them; -1 if it is in none."""

    names: list[str]
    codes: np.ndarray

    def order(self) -> np.ndarray:
        """The sites, community by community."""
        return np.argsort(np.where(self.codes < 0, len(self.names), self.codes), kind="stable")


def communities_of(given: Any, sites: Sequence[str]) -> Communities:
    """From lists of sites, with names or without, or from a label for each site."""
    if given is None:
        return Communities([], np.full(len(sites), -1))
    if not _is_list(given):
        raise TypeError(
            "`communities` must be a dict such as {'mood': ['sad', 'tired']}, or hold a label "
            f"for each site, but got {given!r}."
        )
    if not isinstance(given, Mapping | pd.Series) and all(map(_is_list, given)):
        given = dict(enumerate(given, 1))
    first: list[Any] = []
    if isinstance(given, Mapping) and any(map(_is_list, given.values())):
        first = list(given)
        lists = {name: some if _is_list(some) else [some] for name, some in given.items()}
        members = [(site, name) for name, some in lists.items() for site in some]
        given = pd.Series([name for _, name in members], [site for site, _ in members], object)
    labels = by_site(given, sites, "communities") if hasattr(given, "items") else list(given)
    if len(labels) != len(sites):
        raise ValueError(
            f"`communities` has {len(labels)} labels, but the network has {len(sites)} sites. Give "
            "one for each, in the order of the columns, or a dict by name."
        )
    used = pd.Series(labels, dtype=object).dropna().tolist()
    names = [name for name in dict.fromkeys([*first, *used]) if name in used]
    return Communities(list(map(str, names)), pd.Index(names, dtype=object).get_indexer(labels))


def _is_list(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes)
