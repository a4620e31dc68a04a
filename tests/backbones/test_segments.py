import numpy as np
import pytest

from asc_jax.backbones import load_backbone, segments
from tests.backbones.reference import make_backbone_config


@pytest.mark.parametrize(
    ("sample_count", "expected"),
    [(3, [[0, 1, 2, 0]]), (4, [[0, 1, 2, 3]]), (6, [[0, 1, 2, 3], [2, 3, 4, 5]])],
)
def test_mean_repeats_short_clips_and_right_aligns_the_last_segment(sample_count, expected):
    waveform, actual = np.arange(sample_count)[:, None] * [1, -1], []
    segments.mean(lambda segment: actual.append(segment) or segment, np.array_split(waveform, 2), 4)
    np.testing.assert_array_equal(actual, np.array(expected)[..., None] * [1, -1])


def test_mean_weights_segments_by_new_sample_count():
    mean = segments.mean(np.sum, iter([np.arange(6.0)[:, None]]), 4)
    assert mean == pytest.approx((4 * 6 + 2 * 14) / 6)


@pytest.mark.parametrize(
    ("sample_count", "segment_count"), [(2000, 1), (2001, 1), (1999, 1), (4001, 2), (4100, 3)]
)
def test_mean_adds_no_segment_for_codec_padding(sample_count, segment_count):
    sums = []
    blocks = np.array_split(np.ones((sample_count, 1)), 5)
    mean = segments.mean(lambda segment: sums.append(segment.sum()) or sums[-1], blocks, 2000)
    assert (mean, len(sums)) == (2000, segment_count)


def test_mean_reduces_the_length_dependence_of_soundnet_conv7(soundnet_weights):
    backbone = load_backbone(make_backbone_config("soundnet", soundnet_weights))

    def embed_waveform(waveform):
        conv7 = backbone.pool([waveform], "sum")["conv7"]
        return conv7 / np.linalg.norm(conv7)

    noise = np.random.default_rng(0).normal(0, 0.1, (220_500, 1)).astype(np.float32)
    prefix, expected = noise[:132_300], embed_waveform(noise)
    segment_error = np.linalg.norm(segments.mean(embed_waveform, [prefix], len(noise)) - expected)
    assert segment_error < 0.5 * np.linalg.norm(embed_waveform(prefix) - expected)
