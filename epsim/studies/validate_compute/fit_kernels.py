"""Fits each GPU family's kernel constants to a table of kernel times.

A family's constant is the product of a starting estimate, a factor that all families share and a factor of its own.
Both factors are pulled towards 1, so a constant that a family's rows do not decide takes the other families' value.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from epsim._util.arrays import Bools, Floats
from epsim.inputs.readers.compute_tables import KernelMeasurement
from epsim.job.compute.kernel_work import KernelKind
from epsim.job.compute.number_formats import Precision
from epsim.job.compute.roofline import POOLED, KernelConstants, KernelTerms, roofline_us
from epsim.studies.validate_compute.kernel_rows import is_eager, peaks_of, row_kernels

_SHARED_PRIOR_WEIGHT, _FAMILY_PRIOR_WEIGHT = 1.0, 0.5
_OUTLIER_ERROR = 0.15
"""Errors above this count less and less. Some frameworks' kernels are several times slower than the others'."""


def damp_outliers(errors: Floats) -> Floats:
    """Returns residuals whose squares sum to Cauchy's loss. SciPy's own option would also damp the priors."""
    return np.sign(errors) * _OUTLIER_ERROR * np.sqrt(np.log1p((errors / _OUTLIER_ERROR) ** 2))


class KernelFit:
    """A table's kernels, grouped so that one call of the roofline predicts a whole group."""

    def __init__(self, rows: Sequence[KernelMeasurement]) -> None:
        self._measured_us = np.array([row.measured_us for row in rows], float)
        families = [peaks_of(row.gpu).family for row in rows]
        self._families = sorted(set(families) - {POOLED})
        self._eager_families = {index: families[index] for index, row in enumerate(rows) if is_eager(row)}
        groups = defaultdict[tuple[str, KernelKind, Precision], list[tuple[float, ...]]](list)
        for index, row in enumerate(rows):
            peaks = peaks_of(row.gpu)
            for kernel in row_kernels(row):
                groups[peaks.family, kernel.kind, peaks.precision(kernel)].append((index, *peaks.terms(kernel)))
        self._groups = {key: np.array(group).T for key, group in groups.items()}

    def fit(self, is_used: Bools) -> dict[str, KernelConstants]:
        """Returns the constants of each family and the pooled ones, fitted to the rows that `is_used` marks."""
        num_constants = len(KernelConstants._fields)
        weights = np.repeat([_SHARED_PRIOR_WEIGHT] + [_FAMILY_PRIOR_WEIGHT] * len(self._families), num_constants)

        def residuals(log_factors: Floats) -> Floats:
            errors = np.log(self.predict_us(self._constants(log_factors)) / self._measured_us)[is_used]
            return np.concatenate([damp_outliers(errors), weights * log_factors])

        return self._constants(least_squares(residuals, np.zeros(len(weights)), ftol=1e-5).x)

    def predict_us(self, constants: dict[str, KernelConstants]) -> Floats:
        times_us = np.zeros(len(self._measured_us))
        for (family, kind, precision), (indices, *terms) in self._groups.items():
            group_us = roofline_us(kind, precision, KernelTerms(*terms), constants[family])
            times_us += np.bincount(indices.astype(int), group_us, len(times_us))
        for index, family in self._eager_families.items():
            times_us[index] += constants[family].eager_launch_us
        return times_us

    def _constants(self, log_factors: Floats) -> dict[str, KernelConstants]:
        shared, *own = log_factors.reshape(len(self._families) + 1, -1)
        pooled = np.array(KernelConstants()) * np.exp(shared)
        by_family = {family: pooled * np.exp(factors) for family, factors in zip(self._families, own, strict=True)}
        return {family: KernelConstants(*values.tolist()) for family, values in (by_family | {POOLED: pooled}).items()}
