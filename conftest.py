"""What the tests and the docstring examples share."""

import logging

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import matplotlib
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd

import liesel_dfd as dfd

matplotlib.use("Agg")
logging.getLogger("liesel").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _usual_imports(doctest_namespace):
    doctest_namespace.update(dfd=dfd, gs=gs, jax=jax, jnp=jnp, lsl=lsl, np=np, pd=pd, tfd=tfd)
