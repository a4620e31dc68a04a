import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import soundfile

from asc_jax import UserError, load_model
from tests.data import layouts
from tests.runs.harness import (
    CLASSES,
    make_flags,
    parse_table,
    read_predictions,
    run_command,
    spawn_command,
    train_system,
)

RATE_HZ = 16000


@pytest.fixture(scope="module", params=["sys4", "layerwise"])
def model(request, get_trained_run):
    return load_model(get_trained_run(request.param))


def test_relocated_model_predicts_identically_in_a_new_process(
    get_trained_run, clip_table, tmp_path
):
    expected = load_model(get_trained_run("sys4")).predict(clip_table.parent)
    shutil.copytree(get_trained_run("sys4") / "model", tmp_path / "moved")
    stdout, stderr = spawn_command(
        "predict", "--model", tmp_path / "moved", clip_table.parent
    ).communicate()
    header, rows = parse_table(stdout)
    assert header == ["filename", "scene_label", *CLASSES], stderr
    assert [row[:2] for row in rows] == [
        list(pair) for pair in zip(expected.names, expected.labels, strict=True)
    ]
    np.testing.assert_allclose(
        np.array([row[2:] for row in rows], float), expected.probabilities, atol=1e-7
    )


def test_prediction_is_independent_of_batch_and_thread(model):
    clips = [
        layouts.generate_tone(
            index % 3, index, channel_count=1 + index % 2, duration_s=0.01 + 0.7 * index
        )
        for index in range(8)
    ]
    batched_probabilities = model.predict(clips, rate_hz=RATE_HZ).probabilities
    with ThreadPoolExecutor(4) as pool:
        single_probabilities = list(
            pool.map(lambda clip: model.predict(clip, rate_hz=RATE_HZ).probabilities[0], clips)
        )
    np.testing.assert_allclose(single_probabilities, batched_probabilities, atol=1e-5)


def test_prediction_is_independent_of_input_format(model, tmp_path):
    integer_samples = (32768 * layouts.generate_tone(1, 0)).astype(np.int16)
    float_samples = integer_samples / 32768
    inputs = [integer_samples, float_samples[:, 0], np.repeat(float_samples, 2, axis=1)]
    for name, subtype in [
        ("a.WAV", "PCM_16"),
        ("b.wav", "PCM_24"),
        ("c.wav", "FLOAT"),
        ("d.flac", None),
    ]:
        soundfile.write(tmp_path / name, float_samples, RATE_HZ, subtype)
        inputs += [tmp_path / name, io.BytesIO((tmp_path / name).read_bytes())]
    prediction = model.predict(inputs, rate_hz=RATE_HZ)
    assert prediction.labels == [CLASSES[1]] * 11
    assert np.ptp(prediction.probabilities, axis=0).max() < 1e-3


@pytest.mark.parametrize(
    "audio, rate_hz, message",
    [
        (np.zeros(900), None, "rate_hz"),
        (np.zeros((2, 900)), RATE_HZ, "ambiguous"),
        ([0.1, 0.2], RATE_HZ, "not float"),
        ("absent.wav", None, "absent.wav"),
        (np.full(900, np.nan), RATE_HZ, "NaN"),
    ],
)
def test_predict_rejects_invalid_audio(get_trained_run, audio, rate_hz, message):
    with pytest.raises(UserError, match=message):
        load_model(get_trained_run("sys4")).predict(audio, rate_hz=rate_hz)


def test_predict_warns_about_silent_and_narrowband_clips(get_trained_run, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(9000), RATE_HZ)
    layouts.write_clip(tmp_path, "telephone.wav", 0, rate_hz=8000)
    layouts.write_clip(tmp_path, "wideband.wav", 0)
    silence_warning, bandwidth_warning = (
        load_model(get_trained_run("sys4")).predict(tmp_path).warnings
    )
    assert "silent.wav' is digital silence" in silence_warning
    assert "telephone.wav' has no energy above 4." in bandwidth_warning


def test_predict_continues_after_an_unreadable_file(get_trained_run, tmp_path, capsys):
    for directory, class_index in (("a", 0), ("b/deep", 2)):
        layouts.write_clip(tmp_path, f"{directory}/same.wav", class_index)
    (tmp_path / "a/bad.wav").write_text("not audio")
    output = tmp_path / "out.tsv"
    assert (
        run_command("predict", "--model", get_trained_run("sys4"), tmp_path, "--output", output)
        == 1
    )
    assert [row[:2] for row in parse_table(output.read_text())[1]] == [
        [str(tmp_path / "a/same.wav"), CLASSES[0]],
        [str(tmp_path / "b/deep/same.wav"), CLASSES[2]],
    ]
    assert "bad.wav" in capsys.readouterr().err


def test_timeline_scores_each_window_as_a_clip(get_trained_run, tmp_path):
    clips = [
        layouts.generate_tone(class_index, class_index, duration_s=1) for class_index in (2, 0, 1)
    ]
    soundfile.write(tmp_path / "long.wav", np.concatenate(clips), RATE_HZ, "FLOAT")
    arguments = (tmp_path / "long.wav", "--window_s=1", "--output", tmp_path / "t.tsv")
    for _ in range(2):  # The second run replaces the table and the plot of the first.
        assert run_command("predict", "--model", get_trained_run("sys4"), *arguments) == 0
    header, rows = parse_table((tmp_path / "t.tsv").read_text())
    assert header[2:4] == ["start_s", "end_s"]
    assert [row[1] for row in rows] == [CLASSES[class_index] for class_index in (2, 0, 1)]
    values = np.array([row[2:] for row in rows], float)
    assert values[:, :2].tolist() == [[0, 1], [1, 2], [2, 3]]
    model = load_model(get_trained_run("sys4"))
    np.testing.assert_allclose(
        values[:, 2:], model.predict(clips, rate_hz=RATE_HZ).probabilities, atol=1e-6
    )
    assert model.timeline(tmp_path / "long.wav", window_s=2, hop_s=0.5).start_s == [0, 0.5, 1]
    assert "cafe/restaurant" in (tmp_path / "t_plots/1-long.svg").read_text()


def test_embed_writes_ivectors_and_layer_outputs(get_trained_run, clip_table, tmp_path):
    def run_embed(*arguments):
        exit_status = run_command(
            "embed", *arguments, clip_table.parent, "--output", tmp_path / "e.npz"
        )
        assert exit_status == 0
        with np.load(tmp_path / "e.npz") as arrays:
            return dict(arrays)

    ivectors = run_embed("--model", get_trained_run("sys4"))
    assert list(ivectors) == ["filename", "left", "right", "mean"]
    np.testing.assert_allclose(np.linalg.norm(ivectors["left"], axis=1), np.ones(36), atol=1e-4)
    layers = run_embed("--model", get_trained_run("layerwise"))
    assert (layers["pool1"].shape, layers["conv3"].shape) == ((36, 16), (36, 64))
    np.testing.assert_equal(run_embed(*make_flags("layerwise", clip_table)), layers)


def test_embed_returns_equal_rows_for_windows_and_for_a_window_table(get_trained_run, tmp_path):
    waveform = np.concatenate([layouts.generate_tone(index, index) for index in range(3)])[:20_000]
    soundfile.write(tmp_path / "long.wav", waveform, 16_000)
    (tmp_path / "clips.csv").write_text(
        "filename,start_s,end_s\nlong.wav,0,0.5\nlong.wav,0.5,1\nlong.wav,0.75,1.25\n"
    )
    model = load_model(get_trained_run("layerwise"))
    windows = model.embed(tmp_path / "long.wav", window_s=0.5)
    segments = model.embed(tmp_path / "clips.csv")
    assert windows["start_s"].tolist() == [0, 0.5, 0.75]
    for name in ("start_s", "end_s", "pool1", "conv3"):
        np.testing.assert_array_equal(windows[name], segments[name])


def test_load_model_rejects_corrupt_file_and_newer_format(get_trained_run, tmp_path):
    directory = shutil.copytree(get_trained_run("baseline") / "model", tmp_path / "model")
    content = bytearray((directory / "fold-2.npz").read_bytes())
    content[len(content) // 2] ^= 1
    (directory / "fold-2.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"fold-2\.npz is missing or corrupt"):
        load_model(directory)
    index = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(index | {"format": 99}))
    with pytest.raises(UserError, match=r"model\.json has format 99"):
        load_model(directory)


def test_new_clip_lengths_trigger_no_compilation(model, caplog):
    def predict_clips(sample_counts):
        for sample_count in sample_counts:
            model.predict(
                layouts.generate_tone(0, 0, duration_s=sample_count / RATE_HZ), rate_hz=RATE_HZ
            )

    predict_clips([100, 90_000])
    with jax.log_compiles():
        predict_clips(np.random.default_rng(0).integers(1, 200_000, 20))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


def test_saved_model_loads_without_the_pretrained_weights_file(
    soundnet_weights, clip_table, tmp_path
):
    weights_path = shutil.copy(soundnet_weights, tmp_path)
    train_system(
        "layerwise", clip_table, tmp_path / "run", backbone__weights=weights_path, data__folds=1
    )
    (tmp_path / "sound8.npy").unlink()
    names, _, probabilities = read_predictions(tmp_path / "run")
    prediction = load_model(tmp_path / "run").predict([clip_table.parent / name for name in names])
    np.testing.assert_allclose(prediction.probabilities, probabilities, atol=1e-5)
