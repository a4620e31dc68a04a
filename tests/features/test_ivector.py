import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles

from asc_jax import devices
from asc_jax.features import gmm, ivector, lda, spectral
from asc_jax.systems import frames, sizes
from asc_jax.systems.dual_input import encoder

COMPONENT_COUNT, WIDTH, RANK, CLIP_COUNT = 4, 6, 3, 400


@pytest.fixture(scope="module")
def synthetic_data():
    """The statistics of clips sampled from a known model, its matrix, and the clips' factors."""
    rng = np.random.default_rng(0)
    deviations = rng.uniform(0.5, 2, (COMPONENT_COUNT, WIDTH))
    ubm = gmm.Gmm(np.full(4, 0.25), 30 * np.eye(COMPONENT_COUNT, WIDTH), deviations**2)
    matrix = rng.normal(0, 0.4, (COMPONENT_COUNT, WIDTH, RANK))
    factors = rng.normal(size=(CLIP_COUNT, RANK))
    shifts = np.einsum("cnr,br->bcn", matrix, factors)
    components = rng.integers(COMPONENT_COUNT, size=(CLIP_COUNT, 120))
    offsets = shifts[np.arange(CLIP_COUNT)[:, None], components] + rng.normal(
        size=(CLIP_COUNT, 120, WIDTH)
    )
    clip_frames = ubm.means[components] + deviations[components] * offsets
    return (
        jax.vmap(lambda clip_frames: ivector.clip_statistics(ubm, clip_frames))(clip_frames),
        matrix,
        factors,
    )


def test_train_matrix_recovers_subspace_and_scale(synthetic_data):
    clips, matrix, factors = synthetic_data
    initial_matrix = ivector.initial_matrix(
        jax.random.key(0), components=COMPONENT_COUNT, width=WIDTH, rank=RANK
    )
    trained_matrix = ivector.train_matrix(initial_matrix, clips)
    actual, expected = np.reshape(trained_matrix, (-1, RANK)), matrix.reshape(-1, RANK)
    assert np.degrees(subspace_angles(actual, expected).max()) < 3
    np.testing.assert_allclose(
        actual @ actual.T, expected @ np.cov(factors.T) @ expected.T, atol=0.06
    )
    ivectors = ivector.extract(ivector.extractor(trained_matrix), clips)
    assert np.linalg.lstsq(ivectors, factors)[1].max() / CLIP_COUNT < 0.03


def test_extract_matches_closed_form_posterior_mean(synthetic_data):
    clips, matrix, _ = synthetic_data
    actual = ivector.extract(ivector.extractor(jax.device_put(matrix)), clips)
    flat_matrix = matrix.reshape(-1, RANK)
    for index in range(5):
        precision = (
            np.eye(RANK)
            + flat_matrix.T @ np.diag(np.repeat(clips.counts[index], WIDTH)) @ flat_matrix
        )
        expected = np.linalg.solve(precision, flat_matrix.T @ np.ravel(clips.first_order[index]))
        np.testing.assert_allclose(actual[index], expected, atol=1e-4)


def test_accumulate_is_additive_over_padded_blocks(synthetic_data):
    clips, matrix, _ = synthetic_data
    model = ivector.extractor(jax.device_put(matrix))
    mask = np.arange(CLIP_COUNT) < 150
    block_sums = [
        ivector.accumulate(model, jax.tree.map(lambda x, mask=mask: (x.T * mask).T, clips))
        for mask in (mask, ~mask)
    ]
    for first_sum, second_sum, total in zip(
        *block_sums, ivector.accumulate(model, clips), strict=True
    ):
        np.testing.assert_allclose(first_sum + second_sum, total, rtol=1e-3, atol=1e-2)


def test_normalise_centres_and_scales_to_unit_norm():
    unit_vectors = ivector.normalise(np.array([[4.0, 6.0], [1.0, 2.0]]), np.array([1.0, 2.0]))
    np.testing.assert_allclose(unit_vectors, [[0.6, 0.8], [0, 0]], atol=1e-6)


def test_tiled_encoding_matches_pure_functions(monkeypatch):
    rng = np.random.default_rng(1)
    lengths = [1, 7, 100, 101, 1733, 250, 99, 300]
    clips = [rng.normal(rng.normal(size=12), 1, (length, 12)).astype("f4") for length in lengths]
    options = encoder.EncoderOptions(4, 3, 1e-3, 4, 3, 0.01, 1.0, 2, 2)
    models = encoder.fit_frame_models(options, clips, np.arange(8) % 2, jax.random.key(0))
    models |= encoder.fit_matrix(options, models, clips, 8, jax.random.key(1))
    projected_frames, ivectors = encoder.encode_channel(models, clips)

    @jax.jit
    def encode_clip(clip):
        cepstra = spectral.add_deltas(spectral.mfcc(clip, coefficients=4))
        features = frames.standardise_rows(models["scaler"], cepstra)
        sums = jax.tree.map(
            lambda x: x[None], ivector.clip_statistics(gmm.Gmm(**models["ubm"]), features)
        )
        (clip_ivector,) = ivector.extract(ivector.extractor(models["matrix"]), sums)
        return lda.project(lda.Lda(**models["lda"]), clip), clip_ivector

    for index in (0, 3, 4):
        expected_frames, expected_ivector = encode_clip(clips[index])
        np.testing.assert_allclose(projected_frames[index], expected_frames, atol=1e-4)
        np.testing.assert_allclose(ivectors[index], expected_ivector, atol=1e-3)

    monkeypatch.setattr(devices, "get_cache_limit_bytes", lambda: 0)
    uncached_models = encoder.fit_matrix(options, models, clips, 8, jax.random.key(1))
    np.testing.assert_array_equal(uncached_models["matrix"], models["matrix"])


@pytest.mark.parametrize("memory_bytes", [None, 2**32])
def test_statistics_match_pure_functions_for_any_batch_size(memory_bytes, monkeypatch):
    monkeypatch.setattr(devices, "get_memory_limit_bytes", lambda: memory_bytes)
    rng = np.random.default_rng(2)
    lengths = rng.choice([3, 200, 1850], 70)
    clips = [rng.normal(rng.normal(size=12), 1, (length, 12)).astype("f4") for length in lengths]
    options = encoder.EncoderOptions(4, 3, 1e-3, 4, 3, 0.01, 0.05, 2, 2)
    models = encoder.fit_frame_models(options, clips, np.arange(70) % 2, jax.random.key(0))
    projected_frames, blocks = zip(*encoder.iterate_statistics(models, clips, 40), strict=True)
    statistics = jax.tree.map(lambda *arrays: np.concatenate(arrays), *blocks)

    @jax.jit
    def compute_statistics(clip):
        cepstra = spectral.add_deltas(spectral.mfcc(clip, coefficients=4))
        features = frames.standardise_rows(models["scaler"], cepstra)
        return ivector.clip_statistics(gmm.Gmm(**models["ubm"]), features)

    assert [len(clip) for block in projected_frames for clip in block] == lengths.tolist()
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), *map(compute_statistics, clips))
    for actual, reference in zip(statistics, expected, strict=True):
        np.testing.assert_allclose(actual[:70], reference, rtol=1e-4, atol=5e-3)
        assert len(actual) > 70 and not actual[70:].any()


@pytest.mark.parametrize(
    ("cached_batch_count", "cached_group_count"), [(0, 0), (2, 1), (3, 1), (4, 2), (9, 3)]
)
def test_tile_cache_rereads_only_the_groups_beyond_its_budget(
    cached_batch_count, cached_group_count, monkeypatch
):
    group_size, rng, read_indices = frames.get_group_size(), np.random.default_rng(0), []
    # Each complete group fills two batches.
    lengths = rng.integers(101, 201, 2 * group_size + 3)
    clips = [rng.normal(size=(length, 12)).astype("f4") for length in lengths]
    cache_bytes = cached_batch_count * group_size * (108 * 12 * 4 + 100)
    monkeypatch.setattr(devices, "get_cache_limit_bytes", lambda: 8 * cache_bytes)

    def read_clips(indices):
        read_indices.append(list(indices))
        return [clips[index] for index in indices]

    cache = frames.TileCache(read_clips, len(clips), "clips")
    for _ in range(3):
        outputs = frames.map_tiles(lambda tiles, _: (frames.trim_margins(tiles), None), cache)
        np.testing.assert_equal([values for values, _ in outputs], clips)
    all_indices = list(range(len(clips)))
    assert read_indices == [all_indices] + 2 * [all_indices[cached_group_count * group_size :]]


@pytest.mark.parametrize("fraction", [1e-4, 0.013, 0.3, 0.995, 7.0])
def test_sample_frames_selects_evenly_spaced_frames_of_each_clip(fraction):
    rng = np.random.default_rng(3)
    lengths = [5000, *rng.integers(1, 400, 40), *[100] * 40]
    clips = [rng.normal(size=(length, 12)).astype("f4") for length in lengths]
    sample = frames.sample_frames(clips, np.arange(81), fraction=fraction, cepstrum_count=4)
    for label, clip in enumerate(clips):
        sample_count = max(1, round(min(fraction, 1) * len(clip)))
        indices = np.floor((np.arange(sample_count) + 0.5) * len(clip) / sample_count).astype(int)
        np.testing.assert_array_equal(sample.log_mel[sample.labels == label], clip[indices])


def test_default_sizes_match_paper_on_dcase_2017_fold():
    assert sizes.choose(3510 * 998, 3510) == (1024, 200, 0.001, 0.01, 0.0, 0.0)
    assert sizes.choose(140_000 * 98, 140_000) == (1024, 200, 0.001, 0.01, 0.0, 0.0)
    assert sizes.choose(320 * 498, 320) == (32, 50, 0.1, 0.05, 1.0, 0.5)
    assert sizes.choose(4, 4) == (8, 2, 0.1, 0.05, 1.0, 0.5)
