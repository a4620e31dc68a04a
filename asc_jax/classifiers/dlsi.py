"""Dictionary learning with structured incoherence, DLSI (Ramirez et al. 2010)."""

import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.arrays import Array
from asc_jax.classifiers import calibration
from asc_jax.classifiers.batching import Layers, score_layers
from asc_jax.classifiers.calibration import LayerHyperparameters, subsample_indices
from asc_jax.classifiers.lasso import lasso_cost, sparse_codes
from asc_jax.errors import Range
from asc_jax.shapes import get_bucket_size, stack_padded

_einsum = functools.partial(jnp.einsum, precision="highest")

_GRADIENT_STEPS_PER_EPOCH = 4


class Options(NamedTuple):
    """The hyperparameters of DLSI, which are the keys of `config.dlsi`.

    Attributes:
      atoms: The maximum number of atoms per class.
      sparsity: The weight of the L1 penalty on the codes.
      incoherence: The weight of the penalty on inner products between different classes' atoms.
      shared_cosines: Candidate thresholds for `without_shared`. A threshold of 1 removes no atom.
      epochs: The number of alternations between sparse coding and updating the atoms.
      iterations: The number of ADMM iterations of each lasso.
      class_clips: The maximum number of training clips per class.
    """

    atoms: Annotated[int, Range(1, 1024)] = 40
    sparsity: Annotated[float, Range(1e-4, 1)] = 0.01
    incoherence: Annotated[float, Range(0, 1e3)] = 0.001
    shared_cosines: Annotated[tuple[float, ...], Range(0, 1)] = (1.0, 0.95)
    epochs: Annotated[int, Range(0, 1e4)] = 8
    iterations: Annotated[int, Range(1, 1e5)] = 100
    class_clips: Annotated[int, Range(1, 1e5)] = 1024


class Model(NamedTuple):
    """One layer's dictionaries.

    Attributes:
      atoms: One dictionary per class, `[classes, atoms, width]`. Padding and shared atoms are zero.
    """

    atoms: Array

    @property
    def row_fields(self) -> tuple[str, ...]:
        return ()


def compute_coherence(atoms: jax.Array) -> jax.Array:
    """Returns the sum of |Di Dj'|^2 over pairs of classes i < j, for `[classes, atoms, width]`."""
    return jnp.square(_compute_gram(atoms) * _make_cross_class_mask(atoms)).sum() / 2


def learn(vectors: jax.Array, atoms: jax.Array, options: Options) -> tuple[jax.Array, jax.Array]:
    """Trains one dictionary per class, as in Singh et al. (2018), section IV.

    The objective is the sum of each clip's `lasso_cost` with the dictionary of its class, plus
    `options.incoherence` times `compute_coherence(atoms)`.

    Args:
      vectors: Unit vectors by class, `[classes, clips, width]`. Zero rows are padding.
      atoms: The initial dictionaries, `[classes, atoms, width]`. Zero rows are padding.
      options: The hyperparameters.

    Returns:
      The trained atoms, of norm at most 1, and the objective in each epoch, `[epochs]`.
    """
    compute_costs = jax.vmap(functools.partial(lasso_cost, sparsity=options.sparsity))

    def run_epoch(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, jax.Array]:
        atoms, codes = state
        new_codes = jax.vmap(functools.partial(_encode_vectors, options=options))(vectors, atoms)
        # ADMM stops before convergence, so a clip's previous code can have the lower cost.
        costs, new_costs = (compute_costs(vectors, atoms, x) for x in (codes, new_codes))
        codes = jnp.where((new_costs < costs)[..., None], new_codes, codes)
        cost = jnp.minimum(costs, new_costs).sum() + options.incoherence * compute_coherence(atoms)
        return (_update_atoms(vectors, atoms, codes, options.incoherence), codes), cost

    codes = jnp.zeros((*vectors.shape[:2], atoms.shape[1]))
    (atoms, _), objectives = jax.lax.scan(run_epoch, (atoms, codes), length=options.epochs)
    return atoms, objectives


def without_shared(atoms: jax.Array, threshold: float) -> jax.Array:
    """Zeroes the atoms that classes share, as in Singh et al. (2018), section IV.

    If that would remove more than half of any class's atoms, the layer's vectors are too similar
    for the threshold to discriminate, and no atom is removed.

    Args:
      atoms: The dictionaries, `[classes, atoms, width]`.
      threshold: An atom is shared if its absolute cosine similarity with an atom of another class
        exceeds this value.

    Returns:
      The dictionaries, `[classes, atoms, width]`.
    """
    norms = jnp.linalg.norm(atoms, axis=-1, keepdims=True)
    cosines = _compute_gram(atoms / jnp.maximum(norms, 1e-12)) * _make_cross_class_mask(atoms)
    is_shared = (jnp.abs(cosines).max(axis=-1).clip(max=1) > threshold).reshape(norms.shape)
    is_selective = (2 * is_shared.sum(axis=1) <= (norms > 0).sum(axis=1)).all()
    return jnp.where(is_shared & is_selective, 0, atoms)


def class_scores(model: Model, vectors: jax.Array, options: Options) -> jax.Array:
    """Maps unit vectors, `[clips, width]`, to the negative log lasso cost of each dictionary."""

    def compute_costs(atoms: jax.Array) -> jax.Array:
        codes = _encode_vectors(vectors, atoms, options)
        return lasso_cost(vectors, atoms, codes, sparsity=options.sparsity)

    return -jnp.log(jax.vmap(compute_costs, out_axes=1)(model.atoms))


def tune(
    layers: Layers, labels: np.ndarray, folds: np.ndarray, options: Options
) -> list[LayerHyperparameters]:
    """Selects each layer's "shared_cosine" and "temperature". The arguments are `svm.tune`'s."""

    def fit_and_score(layers: Layers, labels: np.ndarray, held_out_layers: Layers) -> np.ndarray:
        atoms, scores = _fit_dictionaries(layers, labels, options), []
        for threshold in options.shared_cosines:
            models = _make_models(atoms, [threshold] * len(layers), layers)
            scores.append(score_layers(class_scores, models, held_out_layers, options))
        return np.stack(scores)

    grid = [{"shared_cosine": threshold} for threshold in options.shared_cosines]
    return calibration.cross_validate(fit_and_score, layers, labels, folds, [grid] * len(layers))


def fit(
    layers: Layers, labels: np.ndarray, settings: Sequence[LayerHyperparameters], options: Options
) -> list[Model]:
    """Fits each layer's dictionaries, and removes the atoms above its "shared_cosine"."""
    thresholds = [setting["shared_cosine"] for setting in settings]
    return _make_models(_fit_dictionaries(layers, labels, options), thresholds, layers)


def _fit_dictionaries(layers: Layers, labels: np.ndarray, options: Options) -> jax.Array:
    """Returns `[layers, classes, atoms, width]`, initialised from evenly spaced clips."""
    class_indices = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]

    def sample_vectors(max_count: int) -> np.ndarray:
        samples = [subsample_indices(indices, max_count) for indices in class_indices]
        row_count = min(get_bucket_size(max(map(len, samples)), 8), max_count)
        return stack_padded([stack_padded([x[i] for i in samples], row_count) for x in layers])

    vectors, initial_atoms = sample_vectors(options.class_clips), sample_vectors(options.atoms)
    return _learn_dictionaries(vectors, initial_atoms, options)[0]


def _make_models(atoms: jax.Array, thresholds: list[float], layers: Layers) -> list[Model]:
    dictionaries = np.asarray(_remove_shared_atoms(atoms, np.array(thresholds, np.float32)))
    return [Model(dictionaries[index, ..., : x.shape[1]]) for index, x in enumerate(layers)]


_learn_dictionaries = jax.jit(jax.vmap(learn, (0, 0, None)), static_argnums=2)
_remove_shared_atoms = jax.jit(jax.vmap(without_shared))


def _encode_vectors(vectors: jax.Array, atoms: jax.Array, options: Options) -> jax.Array:
    return sparse_codes(vectors, atoms, sparsity=options.sparsity, iterations=options.iterations)


def _update_atoms(
    vectors: jax.Array, atoms: jax.Array, codes: jax.Array, incoherence: float
) -> jax.Array:
    """Runs projected gradient descent on all classes, with each atom's norm at most 1."""
    code_gram = _einsum("kca,kcb->kab", codes, codes)
    correlations = _einsum("kca,kcw->kaw", codes, vectors)

    def run_step(_: int, atoms: jax.Array) -> jax.Array:
        gram = _compute_gram(atoms)
        cross_gram = gram * _make_cross_class_mask(atoms)
        coherence_gradient = _einsum("ab,bw->aw", cross_gram, atoms.reshape(len(gram), -1))
        gradient = _einsum("kab,kbw->kaw", code_gram, atoms) - correlations
        gradient += 2 * incoherence * coherence_gradient.reshape(atoms.shape)
        # Absolute row sums bound the curvature of both terms, so a step cannot overshoot.
        curvature = jnp.abs(code_gram).sum(axis=-1, keepdims=True)
        curvature += 6 * incoherence * jnp.abs(gram).sum(axis=-1).max()
        atoms -= gradient / jnp.maximum(curvature, 1e-12)
        return atoms / jnp.maximum(jnp.linalg.norm(atoms, axis=-1, keepdims=True), 1)

    return jax.lax.fori_loop(0, _GRADIENT_STEPS_PER_EPOCH, run_step, atoms)


def _compute_gram(atoms: jax.Array) -> jax.Array:
    rows = atoms.reshape(-1, atoms.shape[-1])
    return _einsum("aw,bw->ab", rows, rows)


def _make_cross_class_mask(atoms: jax.Array) -> jax.Array:
    """Returns, for each pair of atoms, whether they belong to different classes."""
    labels = jnp.repeat(jnp.arange(atoms.shape[0]), atoms.shape[1])
    return labels[:, None] != labels
