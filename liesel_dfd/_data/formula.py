"""The terms of a formula, which formulaic parses and evaluates.

No model holds a `Terms`: it keeps the text and the table, from which the same ones are made again.
"""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from .columns import MAX_CELLS, preview


class Terms:
    """Terms over some `available` columns. Without a formula, each column is one."""

    def __init__(self, formula: str | None, available: list[str]) -> None:
        # Imported here, so that models without covariates do not wait for it.
        from formulaic import SimpleFormula
        from formulaic.parser.types import Factor, Term

        self._text = "." if formula is None else formula
        self._spec: Any = None
        if formula is None:
            # With its space, the intercept has the name of no column.
            factors = [Factor(" 1", eval_method="literal")]
            factors += [Factor(name, eval_method="lookup") for name in available]
            self._terms = SimpleFormula([Term([factor]) for factor in factors])
            self.columns = available
        else:
            self._terms = self._parsed(formula, available)
            self.columns = self._variables(available)

    def _parsed(self, formula: Any, available: list[str]) -> Any:
        from formulaic import Formula, SimpleFormula

        if not isinstance(formula, str):
            raise TypeError(f'`formula` must be text such as "age * sex", but got {formula!r}.')
        if re.search(r"\(\s*[01]\b[^()]*\|", formula):
            raise self._refusal("has a random effect. Pass its labels as `random_intercept`")
        if power := _bare_power(formula):
            raise self._refusal(f"has {power}, which crosses a column with itself. Use I(x**2)")
        with self._explained("cannot be read"):
            terms = Formula(formula, _context={"__formulaic_variables_available__": available})
        if not isinstance(terms, SimpleFormula):
            raise self._refusal("has several parts. Give only the terms, without a response or a |")
        if not any(term.degree == 0 for term in terms):
            raise self._refusal("removes the intercept. Keep it, and pass intercept=0 to fix it")
        return terms

    def _variables(self, available: list[str]) -> list[str]:
        from formulaic.transforms import TRANSFORMS

        factors = [factor for term in self._terms for factor in term.factors]
        used = {factor.expr for factor in factors if factor.eval_method.value == "lookup"}
        for code in (factor.expr for factor in factors if factor.eval_method.value == "python"):
            used |= {
                name for name in _names_in(code) if name in available or name not in TRANSFORMS
            }
        if unknown := sorted(used - set(available)):
            raise self._refusal(
                f"names {preview(unknown)}, but the covariates are {preview(available, 12)}. Write "
                "a name that has spaces or signs between backticks"
            )
        if not used:
            raise self._refusal("uses no covariate. Leave out `formula` and `covariates`")
        return [name for name in available if name in used]

    def fit(self, table: pd.DataFrame, rows: Any = None) -> tuple[np.ndarray, tuple[str, ...]]:
        """The matrix without its intercept, and its columns' names.

        The `rows` of these numbers set knots and centring.
        """
        from formulaic import ModelSpec

        self._check_size(table)
        self._check_compared_labels(table)
        spec = ModelSpec(self._terms, output="numpy", na_action="ignore")
        with self._explained("cannot be evaluated"):
            if rows is not None:
                some = table.iloc[rows].reset_index(drop=True)
                spec = spec.get_model_matrix(some, context=_transforms()).model_spec
            matrix = spec.get_model_matrix(table, context=_transforms())
            self._spec = matrix.model_spec
            names = [_label(name, part) for part in self._spec.structure for name in part.columns]
            return np.asarray(matrix, np.float64)[:, 1:], tuple(names[1:])

    def apply(self, table: pd.DataFrame) -> np.ndarray:
        """The fitted columns, for other rows."""
        assert self._spec is not None
        with self._explained("does not extend to the new covariates"):
            matrix = self._spec.get_model_matrix(table, context=_transforms())
            return np.asarray(matrix, np.float64)[:, 1:]

    def _check_size(self, table: pd.DataFrame) -> None:
        levels = {f"C({name})": series.nunique() for name, series in table.items()}
        levels |= {name: levels[f"C({name})"] for name in table.select_dtypes("category")}
        for term in self._terms:
            size = math.prod(levels.get(factor.expr, 1) for factor in term.factors)
            if size * len(table) > MAX_CELLS:
                raise self._refusal(
                    f"makes {size:,} columns of {len(table):,} rows from {str(term)!r}, which is "
                    f"over the limit of {MAX_CELLS:,} cells. Merge levels, or drop the term"
                )

    def _check_compared_labels(self, table: pd.DataFrame) -> None:
        """Columns are read before terms are, so a comparison with other text would never hold."""
        factors = (factor for term in self._terms for factor in term.factors)
        for code in (factor.expr for factor in factors if factor.eval_method.value == "python"):
            labelled = table.filter(items=_names_in(code)).select_dtypes("category")
            known = {label for _, column in labelled.items() for label in column.cat.categories}
            if unknown := sorted(_compared_texts(code) - known):
                raise self._refusal(
                    f"compares with {unknown[0]!r} in {code}, but no column there has that label. "
                    "Yes and no are read as 1 and 0, and numbers in text as numbers"
                )

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        from formulaic.errors import DataMismatchWarning, FormulaicError

        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                # formulaic would give an unknown level the baseline's effect.
                warnings.simplefilter("error", DataMismatchWarning)
                yield
        except DataMismatchWarning as error:
            levels = re.sub(r"np\.\w+\((.*?)\)", r"\1", re.findall(r"\{.*\}", str(error))[0])
            raise self._refusal(f"{what}: it has no slope for the levels {levels}") from None
        except (FormulaicError, SyntaxError, TypeError, ValueError) as error:
            reason = re.sub(r"\x1b\[[\d;]*m", "", str(error)).rstrip(".")
            raise self._refusal(f"{what}: {reason}") from error

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"The formula {self._text!r} {problem}.")


def _transforms() -> dict[str, Any]:
    """Cubic splines that leave out the constant, which the intercept holds."""
    from formulaic.transforms import TRANSFORMS

    splines = {name: TRANSFORMS[name] for name in ("cr", "cs", "cc")}
    return {name: wraps(f)(partial(f, constraints="center")) for name, f in splines.items()}


def _bare_power(formula: str) -> str:
    """A power of one name outside all brackets, which formulas read as the name alone."""
    while (outer := re.sub(r"\([^()]*\)|\{[^{}]*\}|`[^`]*`", "#", formula)) != formula:
        formula = outer
    found = re.search(r"\w+\s*(\*\*|\^)\s*\d+", formula)
    return found[0] if found else ""


def _nodes_of(code: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(re.sub(r"`([^`]*)`", lambda match: f"Q({match[1]!r})", code))))


def _compared_texts(code: str) -> set[str]:
    """The texts on either side of == or !=, or listed in isin()."""
    sides: list[ast.expr] = []
    for node in _nodes_of(code):
        if isinstance(node, ast.Compare):
            pairs = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
            sides += [s for op, pair in pairs if isinstance(op, ast.Eq | ast.NotEq) for s in pair]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "isin":
            sides += [entry for listed in node.args for entry in getattr(listed, "elts", [])]
    return {s.value for s in sides if isinstance(s, ast.Constant) and isinstance(s.value, str)}


def _names_in(code: str) -> set[str]:
    """The values that Python code reads. formulaic's own list misses those under bs() or poly()."""
    nodes = _nodes_of(code)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    names = set(nodes) - {call.func for call in calls}
    texts = [arg for call in calls if ast.unparse(call.func) == "Q" for arg in call.args]
    return {node.id for node in names if isinstance(node, ast.Name)} | {
        str(text.value) for text in texts if isinstance(text, ast.Constant)
    }


def _label(name: str, part: Any) -> str:
    """arm[b] for formulaic's arm[T.b], and C(dose)[2] for its C(dose)[T.2.0]."""
    for scoped in (factor for term in part.scoped_terms for factor in term.factors):
        expr = scoped.factor.expr
        if scoped.reduced:
            name = name.replace(f"{expr}[T.", f"{expr}[", 1)
        if expr.startswith("C("):
            name = re.sub(rf"({re.escape(expr)}\[-?\d+)\.0\]", r"\1]", name)
    return name
