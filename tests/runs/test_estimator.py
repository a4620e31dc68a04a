import pickle
import warnings

import numpy as np
import pytest
import soundfile
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.utils import get_tags

from asc_jax import Classifier, UserError
from tests.data import layouts

RATE_HZ = 16_000
SMALL_GMM = {"gmm.components": 2, "gmm.iterations": 3}
LABELS, GROUPS = np.arange(24) % 3, np.arange(24) // 6
WAVEFORMS = np.stack(
    [layouts.generate_tone(class_index, seed)[:, 0] for seed, class_index in enumerate(LABELS)]
)


@pytest.mark.parametrize("job_count", [None, 2])
def test_classifier_supports_grouped_cross_validation_and_grid_search(job_count):
    model = Classifier("baseline", RATE_HZ, SMALL_GMM)
    options = {"cv": GroupKFold(2), "n_jobs": job_count}
    scores = cross_val_score(
        model, WAVEFORMS, LABELS, groups=GROUPS, params={"groups": GROUPS}, **options
    )
    assert scores.tolist() == [1, 1]
    # Two mel bands at 4 kHz retain too little pitch information to separate the classes.
    narrowband_overrides = SMALL_GMM | {
        "features.rate_hz": 4000,
        "features.bands": 2,
        "features.cepstra": 1,
    }
    search = GridSearchCV(
        model, {"overrides": [narrowband_overrides, SMALL_GMM]}, scoring="neg_log_loss", **options
    )
    search.fit(WAVEFORMS, LABELS, groups=GROUPS)
    assert search.best_params_ == {"overrides": SMALL_GMM}
    np.testing.assert_array_equal(search.predict(WAVEFORMS), LABELS)


def test_classifier_fits_paths_or_arrays_pickles_and_preserves_label_type(tmp_path):
    paths = [
        layouts.write_clip(tmp_path, f"{index}.wav", class_index, subtype="FLOAT")
        for index, class_index in enumerate(LABELS)
    ]
    waveforms, labels = ([soundfile.read(path)[0] for path in paths], np.array([10, 2, 1])[LABELS])
    model = Classifier("baseline", overrides=SMALL_GMM).fit(paths, labels)
    array_model = clone(model).set_params(rate_hz=RATE_HZ)
    with pytest.raises(NotFittedError):
        array_model.predict(waveforms)
    probabilities = pickle.loads(pickle.dumps(model)).predict_proba(paths)
    np.testing.assert_allclose(
        array_model.fit(waveforms, labels).predict_proba(waveforms), probabilities, atol=1e-5
    )
    assert model.classes_.tolist() == [1, 2, 10]
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], labels)
    np.testing.assert_array_equal(model.predict(paths), labels)


@pytest.mark.parametrize(
    "model, message",
    [
        (Classifier("baseline"), "rate_hz"),
        (Classifier("sys4", RATE_HZ, {"network.layers": 2}), "network.layers has no effect"),
        (Classifier("baseline", RATE_HZ, {"data.source": "x"}), "data.source has no effect"),
    ],
)
def test_fit_rejects_invalid_parameters(model, message):
    with pytest.raises(UserError, match=message):
        model.fit(WAVEFORMS, LABELS)


class FakeDataFrame:
    """Like a pandas DataFrame, iterates over its column names and converts to a 2-D array."""

    def __init__(self, **columns):
        self.columns = columns

    def __iter__(self):
        return iter(self.columns)

    def __len__(self):
        return len(np.asarray(self))

    def __array__(self, dtype=None, copy=None):
        return np.array(list(self.columns.values()), object).T


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    return [
        str(layouts.write_clip(directory, f"{index}.wav", class_index))
        for index, class_index in enumerate(LABELS)
    ]


@pytest.fixture(scope="module")
def fitted_classifier(paths):
    return Classifier("baseline", RATE_HZ, SMALL_GMM).fit(paths, LABELS)


@pytest.mark.parametrize(
    "convert_paths",
    [
        iter,
        np.array,
        lambda paths: FakeDataFrame(filename=paths),
        lambda paths: np.array(paths)[:, None],
        lambda paths: [[path] for path in paths],
    ],
)
def test_classifier_accepts_any_container_of_paths(fitted_classifier, paths, convert_paths):
    model = clone(fitted_classifier).fit(convert_paths(paths), LABELS)
    np.testing.assert_array_equal(
        model.predict_proba(convert_paths(paths)), fitted_classifier.predict_proba(paths)
    )
    assert model.score(convert_paths(paths), LABELS) == 1
    assert get_tags(model).input_tags.string and get_tags(model).input_tags.one_d_array


def test_classifier_rejects_scalar_directory_and_multi_column_input(
    fitted_classifier, paths, tmp_path
):
    single_path = layouts.write_clip(tmp_path, "only.wav", 0)
    for invalid_input, message in [
        (paths[0], "must be a list of clips"),
        (single_path, "must be a list of clips"),
        (single_path.read_bytes(), "must be a list of clips"),
        ([tmp_path], "is a directory"),
        (FakeDataFrame(filename=paths, site=paths), "one column"),
    ]:
        with pytest.raises(UserError, match=message):
            fitted_classifier.predict(invalid_input)
        with pytest.raises(UserError, match=message):
            clone(fitted_classifier).fit(invalid_input, LABELS)


def test_classifier_emits_model_warnings_as_python_warnings(fitted_classifier, paths, tmp_path):
    soundfile.write(silence_path := tmp_path / "silence.wav", np.zeros(RATE_HZ), RATE_HZ)
    expected = fitted_classifier.model_.predict([paths[0], silence_path]).warnings
    for method in (fitted_classifier.predict, fitted_classifier.predict_proba):
        with pytest.warns(UserWarning, match="silence.wav") as records:
            method([paths[0], silence_path])
        assert [str(record.message) for record in records] == expected
        assert records[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        fitted_classifier.predict(paths[:1])
    content = layouts.write_clip(tmp_path, "truncated.wav", 0).read_bytes()
    (tmp_path / "truncated.wav").write_bytes(content[: len(content) // 2])
    with pytest.warns(UserWarning, match="truncated.wav"):
        clone(fitted_classifier).fit([*paths, tmp_path / "truncated.wav"], [*LABELS, 0])
