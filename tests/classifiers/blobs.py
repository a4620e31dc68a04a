"""Synthetic classes of unit vectors with a common offset, like that of pooled layer outputs."""

import numpy as np

from asc_jax.classifiers.normalise import normalise_l2


def make_blobs(class_sizes, width=12, *, offset=2.0, noise_std=0.5, seed=0):
    """Returns shuffled vectors and labels. The class centres are seeded by `width`, not `seed`."""
    centres = np.random.default_rng(width).normal(size=(len(class_sizes), width))
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    vectors = offset + centres[labels] + noise_std * rng.normal(size=(len(labels), width))
    return normalise_l2(vectors.astype(np.float32)), labels
