"""`Fit` and `load`."""

import html
import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._calibration.calibrate import Calibration
from .._engine.files import writable
from .._jax.progress import progress
from .._model.signature import difference
from .._reports.draws import Analysis, warn_of
from .._reports.posterior import Posterior
from .._reports.summaries import entry_table
from . import storage
from .run import Run
from .verdict import MAX_RHAT

MAX_DRAWS = 10_000
_SHOWN_ROWS = 12
_SHOWN_COLUMNS = ["mean", "sd", "lower", "upper", "inclusion", "ess", "rhat"]


class Fit(Analysis):
    """A model, its draws and a verdict on them, as `fit` and `load` return them.

    Every function that takes a model and results takes a `Fit` in their place.
    """

    def __init__(self, run: Run, stopped: str = "") -> None:
        self._run, self._stopped = run, stopped
        self._results: tuple[Any, Any] = None, None

    @property
    def model(self) -> lsl.Model:
        """The fit's own copy of the model, calibrated and with its kernels."""
        return self._run.model

    @property
    def results(self) -> gs.SamplingResults:
        """Goose's results: the draws of all epochs, and what the kernels reported."""
        run = self._run
        assert run.chains is not None
        if self._results[0] is not run.chains:
            with self._precision():
                results = run.chains.merged().results(run.kernels)
            vars(results)["model_signature"] = run.signature
            self._results = run.chains, results
        vars(self._results[1])["not_converged"] = "" if self.converged else self.verdict
        return self._results[1]

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` found, in `fit` or by hand before it.

        None if no loss is calibrated, or the model was loaded or renamed after its calibration.
        """
        return self._run.calibration

    @property
    def converged(self) -> bool:
        """Whether the kernels ran soundly and all reported quantities are precise enough."""
        verdict = self._run.verdict()
        return verdict is not None and verdict.meets(self._run.ess)

    @property
    def verdict(self) -> str:
        """In words: whether the fit converged, and if not, the cause and the remedy."""
        run, verdict = self._run, self._run.verdict()
        size = f"{run.num_chains} chains of {run.draws:,} draws"
        if verdict is None:
            return f"Not converged: stopped after {size}. Continue with .extend()."
        # Rounded against the fit, so that a missed goal never looks met.
        ess, rhat = np.floor(verdict.ess), np.ceil(1000 * verdict.rhat) / 1000
        figures = f"smallest ESS {ess:,.0f}, largest R-hat {rhat:.3f}"
        if verdict.fault:
            lines = [f"Not converged after {size}, and more cannot help", verdict.fault]
        elif self.converged:
            lines = [f"Converged: {size}, {figures}"]
        else:
            lines = [
                f"Not converged: {self._stopped or 'stopped'} after {size}, with {figures}",
                f"The goal is {run.ess:,.0f} and {MAX_RHAT}, and {verdict.slowest} is furthest "
                "from it. Continue with .extend(); if R-hat does not fall, use tighter priors or "
                "look for several modes",
            ]
        held = [k for k, var in self.model.parameters.items() if var.inference is None]
        if held:
            lines.append(f"Held fixed, for lack of a prior: {', '.join(held)}")
        return "\n".join(f"{line}." for line in (*lines, *verdict.notes))

    def extend(
        self,
        draws: int | None = None,
        *,
        ess: float | None = None,
        max_draws: int = MAX_DRAWS,
        show_progress: bool = True,
    ) -> "Fit":
        """Continue the same chains, in place, and return the fit.

        Without `draws` or `ess`, a fit that has not converged runs until it has, and one that
        has is made at least twice as long.

        Parameters
        ----------
        draws
            Add exactly this many draws to each chain.
        ess
            A new goal for the effective sample size.
        max_draws
            Add at most this many draws to each chain on the way to the goal.
        show_progress
            Whether to show progress after two seconds.
        """
        check_options(ess=ess, draws=draws, max_draws=max_draws)
        if draws is not None and ess is not None:
            raise ValueError(f"Give `draws` or `ess`, not both; got {draws} and {ess}.")
        run = self._run
        with self._precision():
            found = difference(self.model, run.signature, run.signature["tempered"])
        if found:
            raise ValueError(
                f"These chains come from a model with {found} than fit.model now has. Undo the "
                "change, or call dfd.fit(fit.model) for new ones."
            )
        more = draws or (min(run.draws, max_draws) if ess is None and self.converged else 0)
        if more and run.draws + more > run.room():
            raise ValueError(f"{more:,} more draws do not fit in memory. Ask for fewer.")
        assert run.chains is not None
        run.chains, run.ess = run.chains.cut_short(), ess or run.ess
        if run.draws:
            # Draws that a user has seen are never thrown away for a longer adaptation.
            run.settle()
        limit = run.draws + max_draws

        def work() -> None:
            run.add(more)
            if draws is None:
                run.until_enough(limit)

        with progress("Fitting", show=show_progress):
            return self._complete(work, "stopped" if draws else "reached its limit")

    def _precision(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(self._run.x64)

    def _complete(self, work: Callable[[], None], ending: str) -> "Fit":
        run = self._run
        try:
            with self._precision():
                work()
            self._stopped = ending
        except KeyboardInterrupt:
            if not run.draws:
                raise
            self._stopped = "interrupted"
        finally:
            if run.chains is not None:
                run.checkpoint()
        # Judging thousands of entries would keep an interrupted user waiting.
        if self._stopped == "interrupted":
            warn_of(f"Interrupted after {run.draws:,} draws a chain. Continue with .extend().")
        elif not self.converged:
            warn_of(self.verdict)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, with its model and data, to one file that `load` opens.

        A file of that name is replaced only once the new one is complete.
        """
        with progress("Saving"):
            storage.write(writable(path), self._run.content())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps(self._run.content()),)

    def _table(self) -> tuple[pd.DataFrame, str]:
        """The first rows of the summary, and a remark on the rest."""
        assert self._run.chains is not None
        with self._precision():
            posterior = Posterior(self.model, self._run.chains.posterior().positions)
            table = entry_table(posterior, None, 0.95, diagnose=True)
        table = table[[name for name in _SHOWN_COLUMNS if name in table]]
        if len(table) <= _SHOWN_ROWS:
            return table, ""
        # Each variable gets its turn, so that a long one hides no other.
        turn = table.groupby(level=0).cumcount().to_numpy()
        shown = np.sort(turn.argsort(kind="stable")[:_SHOWN_ROWS])
        return table.iloc[shown], f"{_SHOWN_ROWS} of {len(table):,} rows; dfd.summary gives all."

    def __repr__(self) -> str:
        if self._run.verdict() is None:
            return self.verdict
        table, remark = self._table()
        return f"{self.verdict}\n{table.to_string(**_FORMAT)}\n{remark}".rstrip()

    def _repr_html_(self) -> str:
        body = "".join(f"<p>{html.escape(line)}</p>" for line in self.verdict.splitlines())
        if self._run.verdict() is not None:
            table, remark = self._table()
            body += f"{table.to_html(**_FORMAT)}<p>{remark}</p>"
        # The classes keep notebooks from reading dollar signs in names as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


_FORMAT: dict[str, Any] = {
    "float_format": "{:.3g}".format,
    "formatters": {"ess": "{:.0f}".format, "rhat": "{:.3f}".format},
    "na_rep": "",
    "index_names": False,
}


def _unpickled(content: bytes) -> Fit:
    return Fit(Run.restored(pickle.loads(content)))


def check_options(ess: Any, **counts: Any) -> None:
    is_number = isinstance(ess, int | float | np.number) and not isinstance(ess, bool)
    if ess is not None and not (is_number and 0 < ess < np.inf):
        raise ValueError(f"`ess` must be a positive number, such as 400, but got {ess!r}.")
    for name, value in counts.items():
        least = {"num_chains": 2, "adaptation": 40, "seed": 0}.get(name, 1)
        is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if value is not None and not (is_whole and value >= least):
            raise ValueError(f"`{name}` must be a whole number from {least}, but got {value!r}.")


def load(path: str | os.PathLike[str]) -> Fit:
    """Open what `Fit.save`, or `fit` with a ``save_path``, has written.

    The file holds a pickle, which can run code as it opens. Load only files that you trust.
    """
    with progress("Loading"):
        return Fit(Run.restored(storage.read(Path(path).expanduser())))
