"""The parameters that `response` makes, from a family's defaults and the user's replacements."""

from dataclasses import dataclass
from typing import Any

import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .._core.spaces import Labels
from .._data.observations import check_same_coding
from .._families.base import Prior


@dataclass
class Parameters:
    """Makes parameters, and uses up the replacements as it goes."""

    prefix: str
    given: dict[str, Any]
    priors: dict[str, Prior]
    """The defaults of the inputs that are still to be made."""

    def make(self, key: str, prior: Prior, centre: Any = 0.0, labels: Any = None) -> Any:
        name, scale = self.prefix + key, np.asarray(prior.scale, float)
        given = self.given.pop(key, ...)
        if 0 in prior.shape:
            # A single site has no couplings.
            return 0.0
        if given is ...:
            normal = (tfd.HalfNormal, scale) if prior.positive else (tfd.Normal, centre, scale)
            given = lsl.Dist(*(prior.distribution or normal))
        if isinstance(given, lsl.Dist):
            given = lsl.Var.new_param(np.full(prior.shape, prior.start), given, name=name)
        elif callable(given):
            given = given(prior.shape, name=name)
        # A selection prior takes the scale and the sign of the default that it replaces.
        fits = isinstance(given, lsl.Var) and np.shape(given.value) == prior.shape
        if fits and given.model is None and "follow" in given.info:
            given.info.pop("follow")(prior)
            given.update()
        named = labels is not None and isinstance(given, lsl.Var)
        if named and tuple(map(len, labels)) == np.shape(given.value):
            for ours, theirs in zip(labels, given.info.get("labels", ()), strict=False):
                check_same_coding(
                    Labels(tuple(ours)), Labels(tuple(theirs)), "this response", repr(given.name)
                )
            given.info["labels"] = labels
        return given
