"""The conformance test, which checks a system's contract by training it on generated audio."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict
from numpy.testing import assert_allclose, assert_equal

from asc_jax.data.audio.decoders import Samples
from asc_jax.data.corpus import Clip
from asc_jax.experiment import protocol
from asc_jax.experiment.train import build_validated_system
from asc_jax.inference.model import Model
from asc_jax.storage import files, models, store
from asc_jax.storage.store import Store
from asc_jax.systems.conditioning import make_reader
from asc_jax.systems.contract import Capability, Features, System
from asc_jax.systems.extraction import ClipFeatures, read_system_input

_CLASSES = ("high", "low", "middle")
_TEST_SEED = 100
_TOLERANCE = 1e-3


class GeneratedFit(NamedTuple):
    system: System
    fold: models.FoldModel
    test_features: list[Features]


class _SimulatedKill(BaseException):
    """Interrupts a fit. It bypasses a system's `except Exception`, as SIGKILL would."""


def check_system(config: ConfigDict) -> None:
    """Checks the contract of `System` by fitting `config` three times on 24 generated clips.

    It uses only temporary files, and checks that:

    - the test set has no effect on the trained arrays;
    - a fit that is interrupted and resumed at checkpoints equals an uninterrupted one;
    - the reloaded model scores as the fitted one does, and each clip independently of its batch;
    - `Model.apply` agrees with `Model.predict`, if the system has a `pure_extract`.

    Args:
      config: The system's config, with sizes and epochs reduced so that it trains quickly.

    Raises:
      AssertionError: If a check fails.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        system, fold, features = fit_generated_clips(config, directory / "reference")
        second_fold = fit_generated_clips(config, directory / "second", test_seed=200).fold
        assert_equal(second_fold.arrays, fold.arrays, "the test set affects the trained arrays")
        resumed_fold = _fit_with_interruptions(config, directory / "resumed")
        message = "a resumed fit differs from an uninterrupted one"
        assert_equal(resumed_fold.arrays, fold.arrays, message)

        scores = system.score(fold.arrays, features)
        expected_shape = (len(fold.members), len(features), len(_CLASSES))
        assert scores.shape == expected_shape, f"score's shape must be {expected_shape}"
        _assert_close(scores.sum(-1), np.ones(scores.shape[:2]), "scores do not sum to 1")
        clip_scores = np.concatenate([system.score(fold.arrays, [clip]) for clip in features], 1)
        _assert_close(clip_scores, scores, "a clip's score depends on the rest of its batch")
        model = models.SavedModel(config.to_dict(), _CLASSES, (), system.assets, {1: fold})
        models.write_model(directory / "model", model)
        _check_reloaded_model(models.read_model(directory / "model"), scores)


def _check_reloaded_model(saved_model: models.SavedModel, expected_scores: np.ndarray) -> None:
    model = Model(saved_model)
    (system,) = model.ensemble.systems
    rate_hz = system.rate_hz
    clips = _generate_test_clips(rate_hz, _TEST_SEED)
    features = [system.extract(read_system_input(system, make_reader(clip))) for clip in clips]
    scores = system.score(saved_model.folds[1].arrays, features)
    _assert_close(scores, expected_scores, "the reloaded model differs from the fitted one")
    if Capability.PURE_EXTRACT in system.capabilities:
        samples = clips[-1].path
        assert isinstance(samples, Samples)
        apply_model, waveform_with_gap = jax.jit(model.apply), np.array(samples.array)
        waveform_with_gap[rate_hz // 5 :][: 3 * rate_hz // 5] = 0
        for waveform in (samples.array, waveform_with_gap):
            expected = model.predict(waveform, rate_hz=rate_hz).probabilities[0]
            _assert_close(apply_model(waveform), expected, "apply differs from predict")


def fit_generated_clips(
    config: ConfigDict, directory: Path, test_seed: int = _TEST_SEED
) -> GeneratedFit:
    """Fits a new system as a run does, after extracting all features, the test set's included."""
    system = build_validated_system(config)
    clips = [_generate_clip(system.rate_hz, seed, 0.5 + seed / 80) for seed in range(24)]
    test_clips = _generate_test_clips(system.rate_hz, test_seed)
    split = protocol.draw_validation_split(1, clips, test_clips, config)
    context = protocol.RunContext(system, _CLASSES, Store(directory))
    context = protocol.fit_input_conditioning(context, split)
    protocol.fill_feature_cache(context, [split])
    fold, _ = protocol.fit_fold(context, split, Store(directory / "checkpoints"))
    test_features = list(ClipFeatures(context.system, test_clips, context.cache))
    return GeneratedFit(context.system, fold, test_features)


def _fit_with_interruptions(config: ConfigDict, directory: Path) -> models.FoldModel:
    checkpoint_count = 1
    while True:
        interruption = _interrupt_after_checkpoints(directory / "checkpoints", checkpoint_count)
        with contextlib.suppress(_SimulatedKill), interruption:
            return fit_generated_clips(config, directory).fold
        checkpoint_count *= 2  # keeps the number of restarts logarithmic in the number of epochs


@contextlib.contextmanager
def _interrupt_after_checkpoints(directory: Path, checkpoint_count: int) -> Iterator[None]:
    original_put, counter = Store.put, itertools.count(1)

    def put_entry_and_interrupt(self: Store, *arguments: Any) -> None:
        original_put(self, *arguments)
        if self.directory.is_relative_to(directory) and next(counter) == checkpoint_count:
            raise _SimulatedKill

    with (
        mock.patch.object(Store, "put", put_entry_and_interrupt),
        # A short fit would otherwise end before its first checkpoint.
        mock.patch.object(store, "CHECKPOINT_INTERVAL_S", 0),
    ):
        yield


def _generate_test_clips(rate_hz: int, first_seed: int) -> list[Clip]:
    clip_specs = enumerate((0.013, 0.61, 2.3, 1.07), first_seed)
    return [_generate_clip(rate_hz, seed, duration_s) for seed, duration_s in clip_specs]


def _generate_clip(rate_hz: int, seed: int, duration_s: float) -> Clip:
    """Returns a noisy stereo tone, whose frequency determines its class."""
    rng, class_index = np.random.default_rng(seed), seed % len(_CLASSES)
    time_s = np.arange(round(duration_s * rate_hz))[:, None] / rate_hz
    tone = np.sin(2 * np.pi * (450, 200, 300)[class_index] * rng.uniform(0.85, 1.15) * time_s)
    waveform = rng.uniform(0.02, 0.2) * (tone + rng.normal(0, 0.5, (len(tone), 2)))
    samples, digest = Samples(waveform.astype(np.float32), rate_hz), files.hash_json(seed)
    return Clip(str(seed), samples, _CLASSES[class_index], str(seed), "ab"[seed % 2], digest=digest)


def _assert_close(actual: Any, expected: Any, message: str) -> None:
    assert_allclose(actual, expected, atol=_TOLERANCE, equal_nan=False, err_msg=message)
