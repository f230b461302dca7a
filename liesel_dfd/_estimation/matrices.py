"""Factorisations of curvature matrices that do not depend on the parameters' units."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

_RIDGE = 1e-11
_LARGE = 1000


def equilibrate(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales d, and the matrix divided by d d', whose diagonal is 1, -1 or 0."""
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scale[scale == 0] = 1
    return scale, matrix / scale / scale[:, None]


def rough_diagonal(products: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """The lengths of a Hessian's rows, from its products with a few rows of random signs."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (8, size))
    return np.sqrt(np.mean(np.square(products(signs)), axis=0))


def is_positive(matrix: np.ndarray, slack: float = 1e-9) -> bool:
    """Whether a symmetric matrix is positive semi-definite, whatever its units."""
    try:
        linalg.cholesky(equilibrate(matrix)[1] + slack * np.eye(len(matrix)))
    except (linalg.LinAlgError, ValueError):
        return False
    return True


def positive_root(matrix: np.ndarray, ridge: float = _RIDGE) -> np.ndarray:
    """An upper triangular R with R'R near the matrix, after turning negative curvature round."""
    scale, unit = equilibrate(np.nan_to_num(matrix, posinf=0, neginf=0))
    unit[np.diag_indices_from(unit)] += np.where(np.diag(unit) == 0, 1, ridge)
    try:
        return linalg.cholesky(unit) * scale
    except linalg.LinAlgError:
        values, vectors = linalg.eigh(unit)
        values = np.maximum(np.abs(values), ridge * np.abs(values).max())
        return linalg.cholesky((vectors * values) @ vectors.T) * scale


def whitening(matrix: np.ndarray, flat: float = 1e-12) -> np.ndarray:
    """Columns W with W' |matrix| W = I, that span the directions in which it is not flat."""
    scale, unit = equilibrate(matrix)
    # Where nothing is near flat, Cholesky does it in a tenth of the time.
    root, failed = linalg.lapack.dpotrf(unit.T)
    if not failed and linalg.lapack.dpocon(root, np.linalg.norm(unit, 1))[0] > 100 * flat:
        return linalg.lapack.dtrtri(root, overwrite_c=True)[0] / scale[:, None]
    values, vectors = linalg.eigh(unit, driver="evd")
    curved = np.abs(values) > flat * np.abs(values).max()
    return vectors[:, curved] / np.sqrt(np.abs(values[curved])) / scale[:, None]


def eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of a whitened matrix; of a large one, to six digits."""
    rounded = matrix.astype(np.float32 if len(matrix) > _LARGE else float)
    values, vectors = linalg.eigh(rounded.T, driver="evd", overwrite_a=True)
    return values.astype(float), vectors.astype(float)
