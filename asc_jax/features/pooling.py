"""Temporal pooling of feature maps, in one pass or segment by segment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from asc_jax.arrays import Array, get_namespace
from asc_jax.errors import require_choice

POOLINGS = ("sum", "max", "mean_std")
COMBINED_POOLING = "sum_max_mean_std"
"""All `POOLINGS` in one pass, for the parts of a fused model that share a backbone."""
STATISTIC_RANGES = {
    "sum": range(1),
    "max": range(1, 2),
    "mean_std": range(2, 4),
    COMBINED_POOLING: range(4),
}
"""The indices of each pooling's statistics among those of `COMBINED_POOLING`."""


class Summary(NamedTuple):
    """The sufficient statistics of a segment for one pooling. Unused fields are None.

    Attributes:
      count: The number of time steps, `[maps]`, for "mean_std".
      total: The sum over time, `[maps]`, for "sum" and "mean_std".
      scatter: The sum of squared deviations from the segment's mean, `[maps]`, for "mean_std".
      peak: The maximum over time, `[maps]`, for "max".
    """

    count: Array = None
    total: Array = None
    scatter: Array = None
    peak: Array = None


def pool(values: Array, pooling: str, *, mask: Array | None = None) -> Array:
    """Pools feature maps over time. Singh et al. (2018), section III, use "sum" and "max".

    Args:
      values: A layer output, `[steps, maps]`.
      pooling: "sum", "max" or "mean_std".
      mask: False for the time steps to exclude, `[steps]`. By default, all steps are included.

    Returns:
      A vector, `[maps]`. For "mean_std" it is `[2 * maps]`: the means, then the population standard
      deviations.
    """
    mask = jnp.ones(len(values), bool) if mask is None else mask
    return finalise_summary(summarise(values, mask[:, None], pooling))


def summarise(values: Array, mask: Array, pooling: str, *, axes: tuple[int, ...] = (0,)) -> Summary:
    """Computes the pooling statistics of one segment.

    Args:
      values: A layer output, such as `[steps, maps]`.
      mask: False for the values to exclude. It broadcasts against `values`, and may be all false.
      pooling: "sum", "max" or "mean_std".
      axes: The axes to reduce.

    Returns:
      The statistics, in the shape of `values` without `axes`.
    """
    if pooling == COMBINED_POOLING:
        peak = summarise(values, mask, "max", axes=axes).peak
        return summarise(values, mask, "mean_std", axes=axes)._replace(peak=peak)
    require_choice("pooling", pooling, POOLINGS)
    xp = get_namespace(values, mask)
    if pooling == "max":
        return Summary(peak=xp.where(mask, values, -xp.inf).max(axes))
    total = xp.where(mask, values, 0).sum(axes)
    if pooling == "sum":
        return Summary(total=total)
    step_count = xp.broadcast_to(mask.sum(axes, dtype=values.dtype), total.shape)
    deviations = values - xp.expand_dims(total / step_count.clip(1), axes)
    return Summary(step_count, total, xp.where(mask, deviations**2, 0).sum(axes))


def weight_summary(summary: Summary, weight: Array | float) -> Summary:
    """Returns the summary in which each time step counts `weight` times."""
    weighted_summary = jax.tree.map(lambda field: weight * field, summary._replace(peak=None))
    return weighted_summary._replace(peak=summary.peak)


def merge_summaries(segments: Summary) -> Summary:
    """Merges summaries stacked as `[segments, maps]`, in NumPy or in JAX."""
    peak = None if segments.peak is None else segments.peak.max(0)
    if segments.total is None:
        return Summary(peak=peak)
    total = segments.total.sum(0)
    if segments.count is None:
        return Summary(total=total)
    step_count = segments.count.sum(0)
    deviations = segments.total / segments.count.clip(1) - total / step_count.clip(1)
    scatter = (segments.scatter + segments.count * deviations**2).sum(0)
    return Summary(step_count, total, scatter, peak)


def finalise_summary(summary: Summary) -> Array:
    """Returns the pooled vector, in NumPy or in JAX."""
    if summary.total is None:
        return summary.peak
    if summary.count is None:
        return summary.total
    xp = get_namespace(summary.total)
    # The gradient of `sqrt` is infinite at 0, and ReLU often leaves a feature map at 0.
    has_variance = summary.scatter > 0
    std = has_variance * xp.sqrt(xp.where(has_variance, summary.scatter, 1) / summary.count)
    sum_and_max = [] if summary.peak is None else [summary.total, summary.peak]
    return xp.concat([*sum_and_max, summary.total / summary.count, std])


def concatenate_summaries(summaries: list[Summary]) -> Summary:
    """Concatenates several layers' summaries, so that each field needs one device transfer."""
    return jax.tree.map(lambda *fields: get_namespace(*fields).concatenate(fields), *summaries)
