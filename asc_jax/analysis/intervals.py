"""95% confidence intervals for means over clips whose errors are correlated within groups.

The group is the resampling unit, and the variance is the delete-one-group jackknife estimate. It is
deterministic, takes time linear in the clip count, and maintains its coverage with few groups,
where bootstrap percentile intervals are too narrow.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

_UPPER_QUANTILE = 0.975


class SamplingDesign(NamedTuple):
    """The group and the weight of each clip in a weighted mean."""

    groups: np.ndarray  # [clips], consecutive integers from 0
    weights: np.ndarray  # [clips], summing to 1


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None with one group, whose variance is undefined


class _VarianceEstimate(NamedTuple):
    variance: float
    degrees_of_freedom: float


def build_design(groups: np.ndarray, folds: np.ndarray | None = None) -> SamplingDesign:
    """Returns a design that weights folds equally, from sortable group and fold IDs, `[clips]`."""
    folds = np.zeros(len(groups)) if folds is None else folds
    _, fold_indices, fold_sizes = np.unique(folds, return_inverse=True, return_counts=True)
    group_indices = np.unique(groups, return_inverse=True)[1]  # A group may span folds.
    return SamplingDesign(group_indices, 1 / (len(fold_sizes) * fold_sizes[fold_indices]))


def estimate_accuracy(is_correct: np.ndarray, design: SamplingDesign) -> Estimate:
    """Estimates the weighted mean of `is_correct`, which is `[clips]` or `[seeds, clips]`."""
    is_correct = np.atleast_2d(is_correct).astype(float)
    accuracy = float(np.clip(is_correct.mean(axis=0) @ design.weights, 0, 1))
    if design.groups.max() == 0:
        return Estimate(accuracy, None)
    variance, degrees_of_freedom = _sum_variances(
        _estimate_jackknife_variance(is_correct.mean(axis=0), design),
        _estimate_seed_variance(is_correct, design),
    )
    group_count = _compute_effective_count(np.bincount(design.groups, design.weights))
    clip_count = _compute_effective_count(design.weights)
    minority_rate = min(accuracy, 1 - accuracy)
    binomial_variance = accuracy * (1 - accuracy)
    design_effect = variance * clip_count / binomial_variance if minority_rate > 1e-12 else 0.0
    # With few errors the design effect is unreliable, so shrink it towards the mean group size.
    weight = minority_rate * clip_count / (minority_rate * clip_count + 1)
    design_effect = weight * design_effect + (1 - weight) * clip_count / group_count
    # Wilson interval at the effective sample size (Korn and Graubard). It lies within [0, 1] and
    # has a positive width even at 100% accuracy.
    sample_size = clip_count / max(1.0, design_effect)
    ratio = special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE) ** 2 / sample_size
    centre = (accuracy + ratio / 2) / (1 + ratio)
    half_width = np.sqrt(ratio * accuracy * (1 - accuracy) + ratio**2 / 4) / (1 + ratio)
    lower, upper = np.clip([centre - half_width, centre + half_width], [0, accuracy], [accuracy, 1])
    return Estimate(accuracy, (float(lower), float(upper)))


def estimate_difference(
    values: np.ndarray, baseline: np.ndarray, design: SamplingDesign
) -> Estimate:
    """Returns the paired t-interval of `values - baseline`, `[clips]` or `[seeds, clips]`."""
    samples = [np.atleast_2d(sample).astype(float) for sample in (values, baseline)]
    components = [_estimate_seed_variance(sample, design) for sample in samples]
    if values.dtype == baseline.dtype == bool:
        # A pseudo-count of one disagreement prevents a zero-width interval for equal predictions.
        components.append(_VarianceEstimate(_compute_effective_count(design.weights) ** -2, np.inf))
    differences = samples[0].mean(axis=0) - samples[1].mean(axis=0)
    mean = float(differences @ design.weights)
    if design.groups.max() == 0:
        return Estimate(mean, None)
    variance, degrees_of_freedom = _estimate_jackknife_variance(differences, design)
    # Reduce the degrees of freedom if a few groups account for most of the variance.
    squared_deviations = _compute_jackknife_deviations(differences, design) ** 2
    if squared_deviations.sum() > 1e-30:
        fractions = squared_deviations / squared_deviations.sum()
        concentration = 1 / _compute_effective_count(fractions) - 1 / len(fractions)
        degrees_of_freedom = min(degrees_of_freedom, 2 / max(concentration, 1e-12))
    group_component = _VarianceEstimate(variance, degrees_of_freedom)
    variance, degrees_of_freedom = _sum_variances(group_component, *components)
    half_width = float(special.stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * np.sqrt(variance))
    return Estimate(mean, (mean - half_width, mean + half_width))


def _compute_jackknife_deviations(values: np.ndarray, design: SamplingDesign) -> np.ndarray:
    """Returns the mean of `values` minus its mean without each group, `[groups]`."""
    residuals = np.bincount(design.groups, design.weights * (values - values @ design.weights))
    return residuals / (1 - np.bincount(design.groups, design.weights))


def _estimate_jackknife_variance(values: np.ndarray, design: SamplingDesign) -> _VarianceEstimate:
    weights = np.bincount(design.groups, design.weights)
    variance = (len(weights) - 1) * np.mean(_compute_jackknife_deviations(values, design) ** 2)
    return _VarianceEstimate(float(variance), max(1.0, _compute_effective_count(weights) - 1))


def _estimate_seed_variance(values: np.ndarray, design: SamplingDesign) -> _VarianceEstimate:
    """Returns the between-seed variance of the mean, less the part that the jackknife includes."""
    seed_count = len(values)
    if seed_count == 1 or design.groups.max() == 0:
        return _VarianceEstimate(0.0, np.inf)
    total_variance = np.var(values @ design.weights, ddof=1) / seed_count
    residuals = values - values.mean(axis=0)
    group_variance = np.mean([_estimate_jackknife_variance(row, design)[0] for row in residuals])
    variance = max(0.0, float(total_variance - group_variance / (seed_count - 1)))
    return _VarianceEstimate(variance, seed_count - 1)


def _sum_variances(*terms: _VarianceEstimate) -> _VarianceEstimate:
    """Sums independent variances, with Welch-Satterthwaite degrees of freedom."""
    variance = sum(term.variance for term in terms)
    denominator = sum(term.variance**2 / term.degrees_of_freedom for term in terms)
    if denominator > 0:
        return _VarianceEstimate(variance, variance**2 / denominator)
    return _VarianceEstimate(variance, terms[0].degrees_of_freedom)


def _compute_effective_count(weights: np.ndarray) -> float:
    """Returns Kish's effective sample size for `weights` that sum to 1."""
    return float(1 / np.sum(weights**2))
