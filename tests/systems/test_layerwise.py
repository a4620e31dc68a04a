import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

from asc_jax.backbones import register_backbone
from asc_jax.classifiers import svm
from asc_jax.configs import layerwise, layerwise_dlsi, layerwise_src, whisper
from asc_jax.errors import UserError
from asc_jax.experiment.protocol import is_tuned_on_test_set
from asc_jax.features.pooling import pool
from asc_jax.storage import files
from asc_jax.systems import Examples, build_system
from tests.systems import helpers

METHOD_OVERRIDES = {
    "svm": {},
    "nystroem": {"svm.exact_clips": 0, "svm.landmarks": 16},
    "src": {"layerwise.classifier": "src", "src.iterations": 50},
    "dlsi": {"layerwise.classifier": "dlsi", "dlsi.atoms": 4, "dlsi.class_clips": 8},
    "rbf": {"svm.kernel": "rbf", "layerwise.standardise": True},
}


class IdentityBackbone:
    """A backbone whose layer outputs are the columns of its input."""

    rate_hz, notices = 8000, ()

    def __init__(self, config, weights):
        self.taps, self.weights, self.identity = {"low": 4, "high/er": 6}, {}, {"name": "columns"}

    def pool(self, blocks, pooling):
        values = np.concatenate(list(blocks))
        return {"low": pool(values[:, :4], pooling), "high/er": pool(values[:, 4:], pooling)}


register_backbone("columns", IdentityBackbone)


def make_config(overrides=(), config_module=layerwise):
    config = config_module.get_config()
    config.backbone.name, config.keep_level = "columns", True
    config.svm.degrees, config.svm.gammas = (3, 5), (0.5,)
    config.update_from_flattened_dict(dict(overrides))
    return config


def make_examples(class_sizes, seed=0, noise_std=0.2):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    centres = 1 + np.eye(10)[[0, 1, 2]] * 2 + np.eye(10)[[4, 5, 6]] * 2
    return to_examples(centres[labels] + noise_std * rng.normal(size=(len(labels), 10)), labels)


def to_examples(vectors, labels):
    features = [{"pooled": vector} for vector in np.asarray(vectors, np.float32)]
    return Examples(features, labels, np.arange(len(labels)), tuple(map(str, labels)))


@pytest.fixture
def make_fit(tmp_path_factory):
    def run_fit(system, training_set, validation_set=None, refit_set=None, directory=None):
        directory = directory or tmp_path_factory.mktemp("fit")
        datasets = training_set, validation_set or training_set, refit_set
        task = helpers.make_task(
            directory, *datasets, is_tuned_on_test_set=is_tuned_on_test_set(system.config)
        )
        return helpers.FitOutputs(system, task)

    return run_fit


@functools.cache
def get_system(method):
    return build_system(make_config(METHOD_OVERRIDES[method]))


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("method", METHOD_OVERRIDES)
def test_reloaded_model_reproduces_correct_validation_probabilities(method, make_fit, tmp_path):
    validation_set = make_examples([4] * 3, seed=1)
    fit = make_fit(get_system(method), make_examples([8] * 3), validation_set)
    assert fit.members == tuple(fit.chosen) == ("low", "high/er")
    assert json.loads(json.dumps(fit.chosen))["low"]["temperature"] > 0
    probabilities = fit.validation_probabilities.mean(axis=0)
    assert probabilities[np.arange(12), validation_set.labels].min() > 0.5

    files.write_tree(tmp_path / "model.npz", fit.arrays)
    saved_config = ConfigDict(json.loads(make_config(METHOD_OVERRIDES[method]).to_json()))
    arrays = files.read_tree(tmp_path / "model.npz")
    actual = build_system(saved_config, {}).score(arrays, validation_set.features)
    np.testing.assert_array_equal(actual, fit.validation_probabilities)


@pytest.mark.parametrize("method", METHOD_OVERRIDES)
@pytest.mark.parametrize("value", [0.0, 3.0], ids=["silent", "identical"])
def test_fit_on_constant_features_returns_uniform_probabilities(method, value, make_fit):
    system = get_system(method)
    fit = make_fit(system, to_examples(np.full((24, 10), value), np.arange(24) % 3))
    np.testing.assert_allclose(fit.validation_probabilities, 1 / 3, atol=0.05)
    test_probabilities = system.score(fit.arrays, make_examples([4] * 3).features)
    np.testing.assert_allclose(test_probabilities.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize("method", METHOD_OVERRIDES)
@pytest.mark.parametrize("class_sizes", [(1, 2, 20), (1, 1, 1), (5, 500, 5)], ids=str)
def test_fit_classifies_minority_classes(method, class_sizes, make_fit):
    validation_set = make_examples([4] * 3, seed=1, noise_std=0.1)
    fit = make_fit(get_system(method), make_examples(class_sizes, noise_std=0.1), validation_set)
    assert np.isfinite(fit.validation_probabilities).all()
    predictions = fit.validation_probabilities.mean(axis=0).argmax(axis=1)
    np.testing.assert_array_equal(predictions, validation_set.labels)


def test_validation_set_affects_only_the_refit(make_fit):
    system, training_set = get_system("rbf"), make_examples([8] * 3)
    validation_set, refit_set = make_examples([4] * 3, seed=1), make_examples([12] * 3, seed=2)
    first_fit = make_fit(system, training_set, validation_set)
    assert_trees_equal(make_fit(system, training_set, refit_set).arrays, first_fit.arrays)

    refit = make_fit(system, training_set, validation_set, refit_set)
    assert_trees_equal(refit.validation_probabilities, first_fit.validation_probabilities)
    assert refit.chosen == first_fit.chosen
    vectors = system.embed(None, refit_set.features)["low"]
    mean = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).mean(axis=0)
    np.testing.assert_allclose(refit.arrays["svm"]["0"]["scaler"]["mean"], mean, rtol=1e-5)


def test_duplicates_within_a_group_do_not_cause_overconfidence(make_fit):
    rng = np.random.default_rng(0)
    groups = np.arange(60) // 2
    training_set = to_examples(rng.normal(size=(30, 10))[groups], groups % 3)
    validation_set = to_examples(rng.normal(size=(12, 10)), np.arange(12) % 3)
    fit = make_fit(get_system("src"), training_set._replace(groups=groups), validation_set)
    assert fit.validation_probabilities.max(axis=-1).mean() < 0.5


def test_fit_resumes_from_checkpoints(make_fit, tmp_path, monkeypatch):
    datasets = [make_examples([size] * 3, seed) for seed, size in enumerate((8, 4, 12))]
    uninterrupted_fit = make_fit(get_system("svm"), *datasets, directory=tmp_path)
    monkeypatch.delattr(svm, "tune")
    monkeypatch.delattr(svm, "fit")
    resumed_fit = make_fit(get_system("svm"), *datasets, directory=tmp_path)
    assert_trees_equal(resumed_fit.arrays, uninterrupted_fit.arrays)
    assert resumed_fit.chosen == uninterrupted_fit.chosen


@pytest.mark.parametrize(
    ("pooling", "expected"), [("sum", [4] * 6), ("max", [3] * 6), ("mean_std", [2] * 6 + [1] * 6)]
)
def test_embed_returns_selected_layers_without_normalisation(pooling, expected):
    overrides = {"layerwise.pooling": pooling}
    system = build_system(make_config(overrides | {"layerwise.layers": ("high/er",)}))
    features = system.extract_to_embed([np.ones((1, 10), "f4"), np.full((1, 10), 3, "f4")])
    assert_trees_equal(system.embed(None, [features]), {"high/er": np.array([expected])})
    assert system.feature_key == build_system(make_config(overrides)).feature_key


@pytest.mark.parametrize("sample_count", [4, 400, 800, 1000, 4000])
def test_extract_is_length_invariant_and_embed_pools_the_complete_clip(sample_count):
    system = build_system(make_config({"layerwise.segment_s": 0.1}))
    period = np.random.default_rng(0).uniform(1, 3, (4, 10)).astype("f4")
    blocks = np.array_split(np.resize(period, (sample_count, 10)), 3)
    embedding = system.embed(None, [system.extract_to_embed(blocks)])["low"][0]
    np.testing.assert_allclose(embedding, sample_count * period.mean(axis=0)[:4], rtol=1e-4)
    features = system.extract(blocks)
    np.testing.assert_allclose(features["pooled"], 800 * period.mean(axis=0), rtol=1e-4)


def test_zero_segment_length_pools_the_complete_clip():
    system = build_system(make_config({"layerwise.segment_s": 0.0}))
    assert_trees_equal(system.extract([np.ones((3, 10), "f4")]), {"pooled": np.full(10, 3)})
    assert system.feature_key != get_system("svm").feature_key


@pytest.mark.parametrize("class_sizes", [(2, 2, 2), (2, 3, 3)], ids=str)
def test_refit_reselects_settings_if_a_class_was_never_held_out(class_sizes, make_fit):
    system, refit_set = get_system("svm"), make_examples(class_sizes)
    training_set = make_examples([size - 1 for size in class_sizes])
    fit = make_fit(system, training_set, make_examples([1] * 3, seed=1), refit_set)
    assert fit.chosen == make_fit(system, refit_set).chosen
    assert fit.chosen != make_fit(system, training_set).chosen


def test_optimistic_protocol_selects_settings_on_the_test_set(make_fit):
    system = build_system(make_config({"protocol.tune_on": "test", "svm.degrees": (3,)}))
    training_set, test_set = make_examples([8] * 3), make_examples([4] * 3, seed=1)
    # Platt's target for 12 correct predictions, and zero confidence for 12 errors.
    probabilities = make_fit(system, training_set, test_set).validation_probabilities
    assert probabilities.max(axis=-1).mean() == pytest.approx(13 / 14, abs=0.02)
    mislabelled_set = test_set._replace(labels=(test_set.labels + 1) % 3)
    probabilities = make_fit(system, training_set, mislabelled_set).validation_probabilities
    np.testing.assert_allclose(probabilities, 1 / 3, atol=0.01)
    assert_trees_equal(probabilities.argmax(axis=-1), np.stack([test_set.labels] * 2))


def test_fit_reports_the_effective_svm_penalty(make_fit):
    overrides = {"svm.kernel": "linear", "svm.penalties": (1e6,), "svm.iterations": 500}
    fit = make_fit(build_system(make_config(overrides)), make_examples([20] * 3, noise_std=3.0))
    assert fit.chosen["low"]["C"] in (1, 10, 100, 1000)


@pytest.mark.parametrize("method", ["src", "dlsi"])
def test_nearly_parallel_vectors_do_not_collapse_to_the_majority_class(method, make_fit):
    def make_parallel_examples(class_sizes, seed):
        examples = make_examples(class_sizes, seed)
        vectors = [1 + 1e-3 * features["pooled"] for features in examples.features]
        return to_examples(vectors, examples.labels)

    validation_set = make_parallel_examples((6, 6), 1)
    fit = make_fit(get_system(method), make_parallel_examples((40, 3), 0), validation_set)
    predictions = fit.validation_probabilities.argmax(axis=-1)
    assert_trees_equal(predictions, np.stack([validation_set.labels] * 2))


def test_extract_rejects_non_finite_features():
    with pytest.raises(UserError, match="not finite"):
        get_system("svm").extract([np.full((2, 10), 3e38, "f4")])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layerwise.layers": ("low", "lwo")}, "'lwo'; choose from low, high/er"),
        ({"layerwise.pooling": "median"}, "choose from sum, max, mean_std"),
        ({"layerwise.classifier": "knn"}, "choose from svm, src, dlsi"),
        ({"layerwise.inner_folds": 1}, "inner_folds"),
        ({"layerwise.segment_s": 0.01}, "segment_s"),
        ({"svm.kernel": "sigmoid"}, "choose from poly"),
        ({"svm.degrees": ()}, "one or more numbers"),
        ({"svm.degrees": ("3,4",)}, "one or more numbers"),
        ({"svm.degrees": (2.5,)}, "only integers"),
        ({"svm.penalties": (1.0, 0.0)}, "config.svm.penalties is 0.0"),
        ({"layerwise.classifier": "src", "src.sparsity": 0.0}, "config.src.sparsity"),
        ({"layerwise.classifier": "dlsi", "dlsi.atoms": 0}, "config.dlsi.atoms"),
    ],
)
def test_build_system_names_an_invalid_setting(overrides, message):
    with pytest.raises(UserError, match=message):
        build_system(make_config(overrides))


@pytest.mark.parametrize("module", [layerwise, layerwise_src, layerwise_dlsi, whisper])
def test_config_is_locked_and_builds_a_system(module):
    config = make_config(config_module=module)
    assert config.is_locked and module.__name__.endswith(config.name)
    assert build_system(config).member_kind == "layer"


def test_scoring_imports_neither_scikit_learn_nor_scipy():
    script = """
import sys, numpy as np
from asc_jax.systems import layerwise
from asc_jax.classifiers import batching, svm
model = svm.Model(*(np.ones(shape, dtype) for shape, dtype in [
    (2, "f4"), ((1, 2), "f4"), (1, "i4"), ((1, 2), "f4"), ((2, 2), "f4"), ((), "f4"),
    ((), "f8")]))
batching.score_layers(svm.class_scores, [model], [np.ones((1, 2), "f4")], svm.Options())
print(sorted({"sklearn", "scipy"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr
