from pathlib import Path

import numpy as np
import pytest

from asc_jax.data.checks import check_confounds
from asc_jax.data.corpus import Clip, DataOptions
from asc_jax.data.loading import inspect_corpus
from tests.data.noise import RATE_HZ, generate_noise, write_audio

SAMPLE_INDICES = np.arange(RATE_HZ)


@pytest.mark.parametrize(
    ("property_name", "write_confounded_clip"),
    [
        ("Padding", lambda path, samples: write_audio(path, samples * (SAMPLE_INDICES < 9000))),
        ("Padding", lambda path, samples: write_audio(path, samples * (SAMPLE_INDICES > 2000))),
        ("Length", lambda path, samples: write_audio(path, samples[: 6000 + 300 * int(path.stem)])),
        ("The sample rate", lambda path, samples: write_audio(path, samples, 8000)),
        (
            "The number of channels",
            lambda path, samples: write_audio(path, samples, channel_count=2),
        ),
        ("The format", lambda path, samples: write_audio(path.with_suffix(".flac"), samples)),
    ],
)
@pytest.mark.parametrize("labels", [("call", "wind"), ("call", "rain", "wind")])
def test_confounded_class_is_reported(tmp_path, property_name, write_confounded_clip, labels):
    for index in range(6 * len(labels)):
        label = labels[index % len(labels)]
        (write_confounded_clip if label == "call" else write_audio)(
            tmp_path / label / f"{index}.wav", generate_noise(index)
        )
    problems = inspect_corpus(str(tmp_path), DataOptions()).problems
    first_message, *other_messages = [
        problem.message for problem in problems if problem.kind == "giveaway"
    ]
    assert first_message.startswith(
        f"{property_name} alone predicts the class 'call': 6 of its 6 clips"
    )
    assert len(other_messages) == (len(labels) == 2 and property_name != "Padding")


@pytest.mark.parametrize(("class_count", "class_size"), [(2, 3), (2, 6), (3, 4), (5, 10), (10, 40)])
def test_random_file_properties_have_a_low_false_positive_rate(class_count, class_size):
    rng = np.random.default_rng(0)

    def make_clip(label):
        bits = rng.integers(2, size=4).tolist()
        path, rate_hz = Path(("x.wav", "x.mp3")[bits[0]]), (8000, 16000)[bits[1]]
        properties = {"channel_count": 1 + bits[2], "is_padded": bool(bits[3]), "rate_hz": rate_hz}
        return Clip("x", path, str(label), digest="d", duration_s=rng.uniform(1, 9), **properties)

    datasets = (
        [make_clip(index % class_count) for index in range(class_count * class_size)]
        for _ in range(2000 // class_count // class_size)
    )
    assert np.mean([any(check_confounds(clips)) for clips in datasets]) < 0.02
