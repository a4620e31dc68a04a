"""Measures the coverage of the 95% confidence intervals on simulated runs with grouped errors.

python -m benchmarks.interval_coverage
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from asc_jax.analysis import intervals


def simulate_correctness(
    rng: np.random.Generator,
    group_sizes: Sequence[int],
    accuracies: Sequence[float],
    *,
    clustering: float = 0.5,
    seed_count: int = 1,
    seed_std: float = 0.0,
) -> np.ndarray:
    """Returns whether each clip is classified correctly, `[systems, seeds, clips]`."""

    # A clip is correct if its standard normal difficulty is below the accuracy's quantile. The
    # group explains the fraction `clustering` of the variance, and half is common to all systems.
    def sample_difficulty(*shape: int) -> np.ndarray:
        group_effects = np.repeat(rng.normal(size=(*shape, len(group_sizes))), group_sizes, axis=-1)
        clip_effects = rng.normal(size=group_effects.shape)
        return np.sqrt(clustering) * group_effects + np.sqrt(1 - clustering) * clip_effects

    shape = (len(accuracies), seed_count)
    difficulties = (
        np.sqrt(0.5) * sample_difficulty()
        + 0.5 * sample_difficulty(shape[0], 1)
        + 0.5 * sample_difficulty(*shape)
    )
    difficulties = difficulties + seed_std * rng.normal(size=(*shape, 1))
    return difficulties / np.hypot(1, seed_std) < special.ndtri(accuracies)[:, None, None]


def measure_coverage(
    group_sizes: Sequence[int],
    accuracies: Sequence[float],
    *,
    trial_count: int = 1000,
    **options: Any,
) -> np.ndarray:
    """Returns the coverage of the intervals of the first accuracy and of the difference."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    design = intervals.build_design(groups, groups % min(4, len(group_sizes)))
    is_covered = []
    for _ in range(trial_count):
        is_correct_a, is_correct_b = simulate_correctness(rng, group_sizes, accuracies, **options)
        bounds = (
            intervals.estimate_accuracy(is_correct_a, design).interval,
            intervals.estimate_difference(is_correct_a, is_correct_b, design).interval,
        )
        true_values = accuracies[0], accuracies[0] - accuracies[1]
        is_covered.append(
            [low <= value <= high for (low, high), value in zip(bounds, true_values, strict=True)]
        )
    return np.mean(is_covered, axis=0)


def main() -> None:
    cases = [(0.8, 0.75), (0.95, 0.92), (0.99, 0.98)]
    print("Coverage of an accuracy's interval / of a difference's, in %, by true accuracies.\n")
    print("| groups x clips | clustering |", *(f"{a:.0%} and {b:.0%} |" for a, b in cases))
    print("| --- " * (len(cases) + 2) + "|")
    for group_count, group_size in [(200, 2), (60, 20), (20, 20), (10, 20), (5, 20)]:
        for clustering in (0.1, 0.5, 0.9):
            coverages = [
                measure_coverage(
                    [group_size] * group_count, case, clustering=clustering, trial_count=1500
                )
                for case in cases
            ]
            cells = (
                f"{100 * accuracy:.1f} / {100 * difference:.1f} |"
                for accuracy, difference in coverages
            )
            print(f"| {group_count} x {group_size} | {clustering} |", *cells)


if __name__ == "__main__":
    main()
