import html
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal
from sklearn.linear_model import Ridge

from asc_jax import experiment, load_model, settings
from asc_jax.backbones import batching, register_backbone
from asc_jax.classifiers import ridge
from asc_jax.errors import UserError
from asc_jax.features import microphones
from asc_jax.storage import runs
from asc_jax.systems import Examples, build_system, scenes
from tests.backbones.reference import make_noise, pool_layers
from tests.data import layouts
from tests.runs import harness
from tests.systems.helpers import FitOutputs, make_task

YAMNET_OVERRIDES = {"backbone.name": "yamnet", "backbone.weights": "random"}


class SpectrogramBackbone:
    """A custom backbone without `pure_pool`."""

    rate_hz, notices = 8000, ()

    def __init__(self, config, weights):
        self.taps, self.weights, self.identity = {"bands": 17}, {}, {"name": "bands"}

    def pool(self, blocks, pooling):
        frames = signal.spectrogram(np.concatenate(list(blocks)).mean(1), nperseg=32)[2]
        return pool_layers({"bands": np.log(frames.T + 1e-9)}, pooling)


def make_config(overrides=()):
    register_backbone("bands", SpectrogramBackbone)
    defaults = {"scenes.segment_s": "1", "scenes.views": "2", "backbone.name": "bands"}
    return settings.apply_overrides(settings.load_config("scenes"), defaults | dict(overrides))


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return harness.write_dataset(tmp_path_factory.mktemp("clips"), clips_per_class=10)


@pytest.fixture(scope="module")
def yamnet_workdir(table_path, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("scenes") / "run"
    experiment.run(make_config(YAMNET_OVERRIDES | {"data.source": str(table_path)}), workdir)
    return workdir


def test_run_predicts_all_labels_and_reports_layers_and_sounds(yamnet_workdir):
    filenames, labels, _ = harness.read_predictions(yamnet_workdir)
    assert labels == [harness.CLASSES[int(filename[6])] for filename in filenames]
    report = (yamnet_workdir / "report.html").read_text(encoding="utf-8")
    for class_name in harness.CLASSES:
        assert f'>{html.escape(class_name)}</td><td class="text">&lt;sound ' in report
    figure = (yamnet_workdir / "figures/taps.svg").read_text(encoding="utf-8")
    assert "slow whitened block7" in figure


def test_predict_is_gain_invariant_and_matches_apply(yamnet_workdir):
    model = load_model(yamnet_workdir)
    tones = [
        layouts.generate_tone(label, 0, model.rate_hz, 2, duration_s=2.3457) for label in (0, 2)
    ]
    waveform = sum(tones) / 20
    waveforms = [waveform, 5.6 * waveform, waveform / 3.2, 0 * waveform, waveform[:1]]
    probabilities = model.predict(waveforms, rate_hz=model.rate_hz).probabilities
    assert np.isfinite(probabilities).all()
    assert probabilities[0].max() < 0.99
    np.testing.assert_allclose(probabilities[1:3], probabilities[[0, 0]], atol=1e-3)

    def compute_first_probability(waveform):
        outputs = model.apply(waveform)
        return outputs[0], outputs

    compute_gradient = jax.jit(jax.grad(compute_first_probability, has_aux=True))
    gradient, outputs = compute_gradient(waveform)
    np.testing.assert_allclose(outputs, probabilities[0], atol=1e-3)
    assert np.isfinite(gradient).all() and gradient.any()
    assert np.isfinite(compute_gradient(0 * waveform)[0]).all()


def test_probabilities_are_independent_of_test_labels(table_path, tmp_path):
    permuted_path = table_path.with_name("permuted.csv")
    header, *lines = table_path.read_text().splitlines()
    for index, line in enumerate(lines):
        filename, label, fold, group = line.split(",")
        label = harness.CLASSES[harness.CLASSES.index(label) - (fold == "1")]
        lines[index] = ",".join([filename, label, fold, group])
    permuted_path.write_text("\n".join([header, *lines]))
    predictions = []
    for source in (table_path, permuted_path):
        config = make_config({"data.source": str(source), "data.folds": "1"})
        with harness.skip_reporting():
            experiment.run(config, tmp_path / source.stem)
        predictions.append(harness.read_predictions(tmp_path / source.stem))
    assert predictions[0][0] == predictions[1][0]
    np.testing.assert_array_equal(predictions[0][2], predictions[1][2])
    assert "robust" in runs.read_run(tmp_path / "permuted").folds[0].chosen
    with pytest.raises(UserError, match="'bands' has only pool"):
        load_model(tmp_path / "permuted").apply(np.zeros(8000, np.float32))


def test_keep_level_adds_only_the_absolute_level():
    system, waveform = build_system(make_config({"keep_level": "True"})), make_noise(8000)[:, None]
    layers = system.embed(None, [system.extract([gain * waveform]) for gain in (1, 0.1)])
    np.testing.assert_allclose(np.subtract(*layers.pop("absolute level")), np.log(100), atol=1e-2)
    for original_vector, attenuated_vector in layers.values():
        np.testing.assert_allclose(original_vector, attenuated_vector, atol=1e-3)


@pytest.mark.parametrize(("duration_s", "segment_indices"), [(0.3, ([0], [0])), (3, ([0, 2], [1]))])
def test_augmented_copies_filter_alternate_segments(duration_s, segment_indices):
    system, rng = build_system(make_config()), np.random.default_rng(0)
    waveform = make_noise(round(8000 * duration_s))[:, None]
    copies = system.extract_views(np.array_split(waveform, 7), np.random.default_rng(0))
    for features, indices in zip(copies, segment_indices, strict=True):
        response = microphones.impulse_response(microphones.generate(rng), rate_hz=8000)
        segments = [np.resize(waveform[8000 * index :], (8000, 1)) for index in indices]
        # A repeated clip has a nearly constant spectrum, whose variation is sensitive to rounding.
        # So the reference also uses JAX's FFT.
        blocks = [microphones.record(jnp.asarray(segment), response) for segment in segments]
        expected = system.extract(list(map(np.asarray, blocks)))
        np.testing.assert_allclose(features["pooled"], expected["pooled"], atol=1e-4)


def test_yamnet_augmentation_convolves_in_jax_and_reuses_the_compiled_network(monkeypatch, caplog):
    system, waveform = build_system(make_config(YAMNET_OVERRIDES)), make_noise(32_000)[:, None]
    batching.run_step.clear_cache()
    with jax.log_compiles():
        system.extract([waveform])
        assert "Compiling jit(run_step)" in caplog.text
        caplog.clear()
        monkeypatch.setattr(np.fft, "irfft", None)
        copies = system.extract_views([waveform], np.random.default_rng(0))
    assert not np.allclose(copies[0]["pooled"], copies[1]["pooled"], atol=0.01)
    assert "Compiling jit(run_step)" not in caplog.text


def test_yamnet_augmentation_of_stereo_matches_per_channel_filtering():
    system, waveform = build_system(make_config(YAMNET_OVERRIDES)), make_noise(64_000)
    waveform = waveform.reshape(-1, 2)
    actual = system.extract_views([waveform], np.random.default_rng(0))[0]
    microphone = microphones.generate(np.random.default_rng(0))
    response = microphones.impulse_response(microphone, rate_hz=32_000)
    expected = system.extract([signal.lfilter(response, 1, waveform, 0).astype(np.float32)])
    np.testing.assert_allclose(actual["pooled"], expected["pooled"], rtol=2e-3, atol=2e-3)


def make_examples(system, clip_count, seed, *, groups=None, augmented_count=None):
    """Returns 17 strongly predictive features that augmentation corrupts, and 17 weak ones."""
    rng, width = np.random.default_rng(seed), len(system.extract([np.ones((9, 1), "f")])["pooled"])
    labels = np.arange(clip_count) % 3

    def make_features(label, distortion):
        vector = np.zeros(width, np.float32)
        vector[:34] = rng.normal(size=34)
        vector[[label, 17 + label]] += 6, 2
        vector[:17] += distortion * rng.normal(1, 2, 17)
        return {"pooled": vector}

    copies = [[make_features(label, 6) for _ in range(system.views)] for label in labels]
    features = [make_features(label, 0) for label in labels]
    groups = np.arange(clip_count) if groups is None else groups
    indices = range((augmented_count or clip_count) if system.views else 0)
    return Examples(features, labels, groups, (), views=copies, augmented_indices=indices)


@pytest.mark.parametrize(
    ("max_exact_row_count", "augmented_count"), [(5000, None), (400, None), (290, 200)]
)
def test_gate_routes_clips_and_augmented_copies_to_their_classifiers(
    max_exact_row_count, augmented_count, tmp_path, monkeypatch
):
    system = build_system(make_config())
    monkeypatch.setattr(scenes, "MAX_EXACT_ROW_COUNT", max_exact_row_count)
    # This rank preserves all 34 features.
    monkeypatch.setattr(scenes, "PROJECTION_RANK", 40 * len(system.layer_columns))
    training_set = make_examples(system, 300, 0, augmented_count=augmented_count)
    test_set = make_examples(system, 600, 1)
    arrays = system.fit(make_task(tmp_path, training_set, None)).arrays
    (clip_probabilities,) = system.score(arrays, test_set.features)
    (copy_probabilities,) = system.score(arrays, [copies[0] for copies in test_set.views])
    assert (clip_probabilities.argmax(1) == test_set.labels).mean() > 0.97
    # The Bayes accuracy of the weak features is 87%.
    accuracy = (copy_probabilities.argmax(1) == test_set.labels).mean()
    assert accuracy > 0.78
    assert copy_probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.06)


@pytest.mark.parametrize(
    ("copy_count", "max_exact_row_count", "has_duplicate"),
    [("2", 400, False), ("2", 200, False), ("0", 200, False), ("2", 400, True)],
)
def test_streaming_refit_adds_only_new_clips_and_matches_scikit_learn(
    copy_count, max_exact_row_count, has_duplicate, tmp_path, monkeypatch
):
    system = build_system(make_config({"scenes.views": copy_count}))
    monkeypatch.setattr(scenes, "MAX_EXACT_ROW_COUNT", max_exact_row_count)
    monkeypatch.setattr(scenes, "PROJECTION_RANK", 40 * len(system.layer_columns))
    digests = (*map(str, range(299)), "0" if has_duplicate else "299")
    development_set = make_examples(system, 300, 0)._replace(digests=digests)
    training_set = make_examples(system, 240, 0)._replace(
        features=development_set.features[:240],
        views=development_set.views[:240],
        digests=digests[:240],
    )
    task = make_task(tmp_path, training_set, make_examples(system, 9, 1), development_set)
    with mock.patch.object(ridge, "fit_pca_basis", wraps=ridge.fit_pca_basis) as fit_basis:
        fit = FitOutputs(system, task)
    assert fit_basis.call_count == 1 + has_duplicate

    # The last classifier is trained once on each clip and each augmented copy.
    clip_rows = zip(development_set.features, development_set.views, strict=True)
    vectors = np.array([row["pooled"] for clip, copies in clip_rows for row in (clip, *copies)])
    vectors = ridge.apply_scaler(vectors, ridge.WeightedScaler(**fit.arrays["scaler"]))
    targets = np.eye(3)[development_set.labels.repeat(1 + system.views)] - 1 / 3
    penalty = fit.chosen["robust" if system.views else "familiar"]["penalty"] * (1 + system.views)
    inputs = np.insert(vectors, 0, 1, axis=1)
    expected = Ridge(penalty, fit_intercept=False).fit(inputs, targets).predict(inputs)
    scores = ridge.compute_scores(vectors, fit.arrays["weights"])
    np.testing.assert_allclose(scores[:, 3:6] if system.views else scores, expected, atol=5e-3)


@pytest.mark.parametrize("copy_count", ["0", "2"])
def test_fit_warns_with_one_group_per_class(copy_count, tmp_path, caplog):
    system = build_system(make_config({"scenes.views": copy_count}))
    training_set = make_examples(system, 15, 0, groups=np.arange(15) % 3)
    test_set = make_examples(system, 60, 1)
    arrays = system.fit(make_task(tmp_path, training_set, None)).arrays
    assert (system.score(arrays, test_set.features)[0].argmax(1) == test_set.labels).mean() > 2 / 3
    assert "not tuned" in caplog.text


def test_find_discriminative_sounds_omits_a_sound_common_to_all_classes():
    logits, names = np.array([[5.0, 0, -9, -30], [5, -9, -2, -20]]), ["wind", "bird", "bus", "harp"]
    margins = scenes.find_discriminative_sounds(logits, np.arange(2), names)
    assert list(map(list, margins)) == [["bird"], ["bus", "harp"]]
    assert margins[0]["bird"] == pytest.approx(0.5**0.5 - np.exp(-4.5), abs=1e-4)
