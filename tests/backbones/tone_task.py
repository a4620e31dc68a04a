"""A tone classification task for `EndToEnd`. As a script, it saves validation probabilities."""

import sys
from pathlib import Path

import jax
import numpy as np

from asc_jax.configs import soundnet_end_to_end
from asc_jax.systems import Examples, build_system, end_to_end_training
from tests.systems import helpers

REDUCED_MIN_STEPS = {"frozen": 16, "fine-tuned": 2}


def build_tone_system(**overrides):
    config = soundnet_end_to_end.get_config()
    config.backbone.weights = "random"
    config.end_to_end.update(hidden_units=32, segment_s=0.11)
    config.train.update(epochs=2, batch_size=6, backbone_learning_rate=1e-5)
    for key, value in overrides.items():
        config["train" if key in config.train else "end_to_end"][key] = value
    return build_system(config)


def make_tone(label, sample_count, seed=0):
    rng = np.random.default_rng([seed, sample_count])
    tone = np.sin((0.05, 0.4, 1.5)[label] * np.arange(sample_count) + rng.uniform(0, 6))
    return (0.1 * tone + rng.normal(0, 0.01, sample_count)).astype(np.float32)[:, None]


def make_tone_task(system, directory, *, refit=False):
    labels, groups = np.arange(18) % 3, np.arange(18)
    waveforms = [make_tone(label, 2000 + 500 * index) for index, label in enumerate(labels)]
    features = [system.extract([waveform]) for waveform in waveforms]
    training_set, validation_set, refit_set = (
        Examples(features[rows], labels[rows], groups[rows], ())
        for rows in (slice(12), slice(12, 18), slice(18))
    )
    return helpers.make_task(directory, training_set, validation_set, refit_set if refit else None)


if __name__ == "__main__":
    end_to_end_training.MIN_STEPS_PER_EPOCH = REDUCED_MIN_STEPS
    output_directory, system = Path(sys.argv[1]), build_tone_system()
    fit = helpers.FitOutputs(system, make_tone_task(system, output_directory))
    np.save(output_directory / "scores.npy", fit.validation_probabilities)
    print(jax.device_count())
