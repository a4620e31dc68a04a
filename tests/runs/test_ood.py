import jax
import numpy as np
import pytest
import soundfile

from asc_jax import load_model
from asc_jax.inference import ood
from asc_jax.storage import models
from asc_jax.storage.store import Store
from asc_jax.systems import Examples, Fitted, System, Task
from asc_jax.systems.fitting import fit_and_refit
from tests.data import layouts
from tests.runs.harness import CLASSES, parse_table, run_command

FEATURE_COUNT = 600


class DescriptorSystem(System):
    extract = fit = None

    def describe(self, features):
        return {"narrow": 1000 * features["x"][:20], "wide": features["x"][20:]}


class OverfittingSystem(System):
    """Scales the embeddings of its training clips by 0.5, which reduces their distances."""

    extract = None

    def fit(self, task):
        return Fitted(
            {"training_ids": np.array([clip["x"][0] for clip in task.training.features])}, ("all",)
        )

    def score(self, arrays, clips):
        return np.full((1, len(clips), 3), 1 / 3)

    def embed(self, arrays, clips):
        x = np.stack([clip["x"] for clip in clips])
        return {"all": x[:, 20:] * np.where(np.isin(x[:, :1], arrays["training_ids"]), 0.5, 1)}


def make_examples(seed, clips_per_class, *, clips_per_group=1, group_std=0.0):
    """Returns Gaussian classes with fixed means, and a random offset of `group_std` per group."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(clips_per_class)), clips_per_class)
    groups = np.arange(len(labels)) // clips_per_group
    features = np.random.default_rng(99).normal(size=(9, FEATURE_COUNT))[labels]
    features += rng.normal(size=features.shape) * rng.lognormal(0, 0.1, (len(features), 1))
    features += group_std * rng.normal(size=(len(features), FEATURE_COUNT))[groups]
    return Examples([{"x": row} for row in features.astype("f")], labels, groups, ())


def detect_ood(detector, clips):
    return (
        ood.compute_distances(detector, ood.compute_descriptors(DescriptorSystem(None), clips)) > 1
    )


@pytest.mark.parametrize(
    ("clips_per_class", "min_ood_rate", "max_ood_rate"), [(5, 0, 0.1), (100, 0.01, 0.08)]
)
def test_detector_has_low_false_positive_rate_and_detects_a_new_class(
    clips_per_class, min_ood_rate, max_ood_rate
):
    detector = ood.fit_detector(DescriptorSystem(None), {}, make_examples(0, [clips_per_class] * 3))
    assert (
        min_ood_rate
        <= detect_ood(detector, make_examples(1, [300] * 3).features).mean()
        <= max_ood_rate
    )
    ood_clips = [{"x": 1.5 * clip["x"]} for clip in make_examples(2, [0, 0, 0, 100]).features]
    assert detect_ood(detector, ood_clips).mean() > 0.9


def test_threshold_generalises_to_new_groups_and_rare_classes():
    group_options = {"clips_per_group": 10, "group_std": 1.5}
    detector = ood.fit_detector(
        DescriptorSystem(None), {}, make_examples(0, [2000, 200, 100], **group_options)
    )
    for clips_per_class in ([500], [0, 0, 500]):
        assert (
            detect_ood(detector, make_examples(1, clips_per_class, **group_options).features).mean()
            < 0.15
        )


def test_detector_size_and_read_count_are_bounded():
    small_examples, accessed_indices = make_examples(0, [50] * 3), []

    class RepeatingFeatures:
        def __getitem__(self, index):
            accessed_indices.append(index)
            return small_examples.features[index % 150]

    large_examples = Examples(
        RepeatingFeatures(), np.resize(small_examples.labels, 140_000), np.arange(140_000), ()
    )
    detectors = [
        ood.fit_detector(DescriptorSystem(None), {}, training_set)
        for training_set in (small_examples, large_examples)
    ]
    assert [array.shape for array in detectors[0]] == [array.shape for array in detectors[1]]
    assert len(accessed_indices) <= 1000


def test_detector_is_finite_for_identical_clips_or_one_group_per_class():
    identical_set = Examples(
        [{"x": np.ones(FEATURE_COUNT, "f")}] * 6, np.arange(6) // 3, np.arange(6), ()
    )
    for training_set in (identical_set, make_examples(0, [4, 4], clips_per_group=4)):
        detector = ood.fit_detector(DescriptorSystem(None), {}, training_set)
        assert all(np.isfinite(array).all() for array in detector)
        assert not detect_ood(detector, training_set.features).any()
    assert (
        ood.fit_detector(
            DescriptorSystem(None), {}, identical_set._replace(groups=np.zeros(6, int))
        )
        is None
    )


def test_threshold_for_learned_embedding_is_calibrated_on_validation_set(tmp_path):
    system, store = OverfittingSystem(None), Store(tmp_path)
    training_set, validation_set, test_set = (make_examples(seed, [60] * 3) for seed in range(3))
    task = Task(
        training_set, validation_set, 3, jax.random.key(0), store, store, refit=training_set
    )
    last_fit, _, distance_scale = fit_and_refit(
        system, task, ood.make_threshold_calibrator(system, task)
    )
    embeddings = system.embed(last_fit.arrays, test_set.features)
    uncorrected_detector, corrected_detector = (
        ood.fit_detector(system, last_fit.arrays, training_set, scale)
        for scale in (1, distance_scale)
    )
    assert (ood.compute_distances(uncorrected_detector, embeddings) > 1).mean() > 0.9
    assert (ood.compute_distances(corrected_detector, embeddings) > 1).mean() < 0.1
    assert (
        ood.make_threshold_calibrator(system, task._replace(is_tuned_on_test_set=True))(
            last_fit.arrays
        )
        == 1
    )


def make_tone(seed=0, duration_s=0.5):
    return layouts.generate_tone(1, seed, channel_count=2, duration_s=duration_s)


def make_clicks(duration_s=0.5):
    sample_count = round(16000 * duration_s)
    noise = np.random.default_rng(0).normal(0, 0.3, (sample_count, 2))
    return (noise * np.exp(-(np.arange(sample_count) % 2000) / 150)[:, None]).astype("f")


@pytest.mark.parametrize("config_name", ["sys1", "layerwise"])
def test_ensemble_and_single_fold_detect_ood_clips(get_trained_run, config_name):
    waveforms = [*map(make_tone, range(10)), make_clicks()]
    for fold in (None, 1):
        is_in_distribution = (
            load_model(get_trained_run(config_name), fold=fold)
            .predict(waveforms, rate_hz=16000)
            .familiar
        )
        assert is_in_distribution.dtype == bool
        assert is_in_distribution[:-1].sum() >= 8
        assert not is_in_distribution[-1]


def test_fused_model_uses_the_components_with_a_detector(get_trained_run, tmp_path):
    exit_status = run_command(
        "fuse", get_trained_run("sys1"), get_trained_run("baseline"), "--workdir", tmp_path
    )
    assert exit_status == 0
    prediction = load_model(tmp_path).predict([make_tone(), make_clicks()], rate_hz=16000)
    assert prediction.familiar.tolist() == [True, False]


def test_predict_reports_and_relabels_ood_clips(get_trained_run, tmp_path, capsys):
    for name, waveform in (("tone", make_tone()), ("clicks", make_clicks())):
        soundfile.write(tmp_path / f"{name}.wav", waveform, 16000)
    tables = []
    for flags in ([], ["--unknown=none of these"]):
        assert run_command("predict", "--model", get_trained_run("sys1"), tmp_path, *flags) == 0
        stdout, stderr = capsys.readouterr()
        assert "clicks.wav' is out-of-distribution" in stderr
        assert "tone.wav" not in stderr
        tables.append(parse_table(stdout))
    (header, (ood_row, in_distribution_row)), relabelled_table = tables
    assert relabelled_table == (
        header,
        [[ood_row[0], "none of these", *ood_row[2:]], in_distribution_row],
    )


@pytest.mark.parametrize("label", ["other", CLASSES[0]])
def test_unknown_label_applies_to_timelines_and_segments(get_trained_run, tmp_path, capsys, label):
    waveform = np.concatenate([*map(make_tone, range(4)), make_clicks(2)])
    soundfile.write(tmp_path / "a.wav", waveform, 16000)
    flags = ["--window_s=0.5", f"--unknown={label}", "--segments", tmp_path / "a.txt"]
    assert (
        run_command("predict", "--model", get_trained_run("sys1"), tmp_path / "a.wav", *flags) == 0
    )
    stdout, stderr = capsys.readouterr()
    assert [row[1] for row in parse_table(stdout)[1]][4:] == [label] * 4
    assert "of 8 windows are out-of-distribution" in stderr
    last_segment = (tmp_path / "a.txt").read_text().splitlines()[-1].split("\t")
    assert (float(last_segment[0]), float(last_segment[1]), last_segment[2]) == (2, 4, label)


def test_models_without_a_detector_warn_and_reject_unknown_flag(get_trained_run, tmp_path, capsys):
    saved_model = models.read_model(get_trained_run("sys1"))
    legacy_folds = {
        number: fold._replace(familiarity=None, clip_s=None)
        for number, fold in saved_model.folds.items()
    }
    models.write_model(tmp_path / "old", saved_model._replace(folds=legacy_folds))
    soundfile.write(clip_path := tmp_path / "a.wav", make_clicks(), 16000)
    for run in (tmp_path / "old", get_trained_run("baseline")):
        assert load_model(run).predict(clip_path).familiar is None
        for flags, status in (([], 0), (["--unknown=other"], 1)):
            assert run_command("predict", "--model", run, clip_path, *flags) == status
            assert "no out-of-distribution detector" in capsys.readouterr().err
