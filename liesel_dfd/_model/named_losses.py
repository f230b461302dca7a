"""The three loss nodes that users write. Saved models name these classes."""

from .._core.losses import ConditionalLoss, FisherLoss, LogisticLoss
from .nodes import LossNode


class DFD(LossNode):
    r"""The discrete Fisher divergence of Matsubara, Knoblauch, Briol and Oates (2024).

    With y⁻ and y⁺ the observation with one site lowered or raised, r = q(y⁻)/q(y) and
    s = q(y)/q(y⁺), the log-probability is -temperature x the sum of :math:`r^2 - 2s` over
    observations and sites. It is not bounded below, and has no minimum on many data sets: see
    `IllPosedError`. The parameters are those of `LossNode`.

    Examples
    --------
    >>> alpha = lsl.Var.new_param(jnp.zeros(2), name="alpha")
    >>> node = dfd.DFD(lambda y, alpha: alpha @ y, space=dfd.Binary(), temperature=0.5, alpha=alpha)
    >>> model = lsl.Model([lsl.Var.new_obs(np.array([[0, 1], [1, 1]]), node, name="y")])
    >>> float(model.log_prob)
    2.0
    """

    loss = FisherLoss()


class LogisticRatio(LossNode):
    r"""The logistic loss on the DFD's neighbours: :math:`\log(1 + r) + \log(1 + 1/s)`.

    It is bounded below, convex in natural parameters, and defined on unbounded counts. On
    binary data each flip counts once, so that it equals `Pseudolikelihood`. The parameters are
    those of `LossNode`.
    """

    loss = LogisticLoss()


class Pseudolikelihood(LossNode):
    """Besag's pseudolikelihood: minus the log of each site's full conditional, summed.

    With one site it is the likelihood. The parameters are those of `LossNode`.
    """

    loss = ConditionalLoss()
