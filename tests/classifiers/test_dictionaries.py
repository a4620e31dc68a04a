import jax
import numpy as np
import pytest
from sklearn.decomposition import sparse_encode

from asc_jax.classifiers import dlsi, sparse
from asc_jax.classifiers.batching import score_layers
from asc_jax.classifiers.lasso import lasso_cost, sparse_codes
from asc_jax.errors import UserError
from tests.classifiers.blobs import make_blobs

learn_dictionaries = jax.jit(dlsi.learn, static_argnums=2)


def make_class_vectors(class_size=24):
    vectors, labels = make_blobs([class_size] * 3, offset=1.0)
    return np.stack([vectors[labels == label] for label in range(3)])


@pytest.mark.parametrize("atom_count", [20, 50, 120])  # below 1x, above 1x and above 2x the width
@pytest.mark.parametrize("sparsity", [0.001, 0.01, 0.1])
def test_sparse_codes_reach_scikit_learn_lasso_objective(atom_count, sparsity):
    dictionary, _ = make_blobs([atom_count // 2] * 2, 32)
    vectors, _ = make_blobs([5, 5], 32, seed=1)
    expected_codes = sparse_encode(np.float64(vectors), np.float64(dictionary), alpha=sparsity)
    squared_errors = np.square(vectors - expected_codes @ dictionary).sum(1)
    expected_costs = squared_errors / 2 + sparsity * np.abs(expected_codes).sum(1)
    codes = sparse_codes(vectors, dictionary, sparsity=sparsity)
    costs = lasso_cost(vectors, dictionary, codes, sparsity=sparsity)
    assert costs.sum() == pytest.approx(expected_costs.sum(), rel=2e-3)


def test_sparse_codes_converge_on_large_dictionary():
    dictionary, _ = make_blobs([2000] * 2, 64)
    vectors, _ = make_blobs([2, 2], 64, seed=1)
    expected_codes = sparse_encode(np.float64(vectors), np.float64(dictionary), alpha=0.01)
    codes = np.stack([sparse_codes(vectors, dictionary, sparsity=0.01), expected_codes])
    actual_cost, expected_cost = (
        lasso_cost(vectors, dictionary, codes, sparsity=0.01).sum(axis=1).tolist()
    )
    assert actual_cost == pytest.approx(expected_cost, rel=2e-3)


def test_src_residuals_match_closed_form():
    # With orthonormal atoms, the code is the vector soft-thresholded by `sparsity`: 0.7, 0.5, 0.
    atoms = np.eye(3, dtype=np.float32)
    (model,) = sparse.fit([atoms], np.array([0, 1, 1]), [{}], sparse.Options())
    actual = sparse.residuals(model, np.float32([[0.8, 0.6, 0]]), sparse.Options(sparsity=0.1))
    np.testing.assert_allclose(actual, [[0.1**2 + 0.6**2, 0.8**2 + 0.1**2]], atol=1e-4)


def test_src_rejects_too_many_clips():
    labels = np.arange(sparse.MAX_CLIP_COUNT + 1) % 2
    with pytest.raises(UserError, match="at most 10,000"):
        sparse.fit([np.ones((len(labels), 1))], labels, [{}], sparse.Options())


def test_coherence_matches_closed_form():
    atoms = np.float32([[[1, 0]], [[0.6, 0.8]], [[0, 1]]])
    assert dlsi.compute_coherence(atoms) == pytest.approx(0.6**2 + 0.8**2)


@pytest.mark.parametrize("incoherence", [0.001, 0.1])
def test_dlsi_objective_decreases_and_penalty_reduces_coherence(incoherence):
    vectors = make_class_vectors()
    options = dlsi.Options(incoherence=incoherence)
    atoms, objectives = learn_dictionaries(vectors, vectors[:, :6], options)
    unpenalised_atoms, _ = learn_dictionaries(
        vectors, vectors[:, :6], options._replace(incoherence=0.0)
    )
    assert (np.diff(objectives) < 0).all()
    norms = np.linalg.norm(atoms, axis=-1, keepdims=True)
    assert norms.max() <= 1 + 1e-6
    # The atoms are normalised, so that shrinking them does not reduce the coherence.
    assert dlsi.compute_coherence(atoms / norms) < dlsi.compute_coherence(unpenalised_atoms)


def test_dlsi_fit_is_invariant_to_padding_and_batching():
    layers = [make_blobs([3, 9, 14], width)[0] for width in (6, 12)]
    labels = make_blobs([3, 9, 14])[1]
    options, settings = dlsi.Options(atoms=6), [{"shared_cosine": 1.0}] * 2
    batch_atoms = dlsi.fit(layers, labels, settings, options)[0].atoms
    (single_model,) = dlsi.fit(layers[:1], labels, settings[:1], options._replace(class_clips=14))
    np.testing.assert_allclose(batch_atoms, single_model.atoms, atol=1e-3)
    assert batch_atoms.any(axis=-1).sum(axis=1).tolist() == [3, 6, 6]


def test_shared_atoms_are_removed_from_both_classes():
    atoms = np.float32([[[1, 0, 0], [0, 1, 0]], [[-0.5, 0, 0.01], [0, 0, 1]]])
    is_retained = np.asarray(dlsi.without_shared(atoms, 0.95)).any(axis=-1)
    assert is_retained.tolist() == [[False, True], [False, True]]


def test_dlsi_retains_nearly_parallel_atoms_and_classifies_correctly():
    vectors, labels = make_blobs([10] * 3, offset=10.0, noise_std=0.2)
    test_vectors, test_labels = make_blobs([10] * 3, offset=10.0, noise_std=0.2, seed=1)
    assert (vectors @ vectors.T).min() > 0.95
    options = dlsi.Options(atoms=6)
    models = dlsi.fit([vectors], labels, [{"shared_cosine": 0.95}], options)
    assert models[0].atoms.any(axis=-1).all()
    (scores,) = score_layers(dlsi.class_scores, models, [test_vectors], options)
    assert (scores.argmax(1) == test_labels).all()
