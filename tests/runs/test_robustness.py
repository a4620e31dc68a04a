import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest
import soundfile
from scipy import signal

from asc_jax import UserError, experiment, load_model
from asc_jax.experiment.robustness import generate_perturbations
from asc_jax.storage.runs import read_run
from tests.runs.harness import make_flags, read_results, run_command, train_system

RATE_HZ = 44_100
NOISE = np.random.default_rng(0).normal(0, 0.05, (4 * RATE_HZ, 1)).astype(np.float32)


def perturb_noise(name, responses=()):
    (perturbation,) = [
        candidate for candidate in generate_perturbations(responses, 4) if candidate.name == name
    ]
    return perturbation.apply(NOISE, RATE_HZ, np.random.default_rng(1))


def compute_power_db(waveform, low_hz=0, high_hz=RATE_HZ):
    frequencies_hz, density = signal.welch(waveform[:, 0], RATE_HZ, nperseg=8192)
    return 10 * np.log10(density[(frequencies_hz >= low_hz) & (frequencies_hz < high_hz)].sum())


def test_each_perturbation_has_its_nominal_effect(tmp_path):
    assert compute_power_db(perturb_noise("gain +15 dB").array) - compute_power_db(
        NOISE
    ) == pytest.approx(15, abs=1e-3)
    noise = perturb_noise("noise 10 dB below").array - NOISE
    assert compute_power_db(NOISE) - compute_power_db(noise) == pytest.approx(10, abs=0.3)
    assert compute_power_db(noise, 250, 500) == pytest.approx(
        compute_power_db(noise, 4000, 8000), abs=1
    )
    narrowband_audio = perturb_noise("nothing above 4 kHz")
    assert (narrowband_audio.rate_hz, len(narrowband_audio.array)) == (8000, 32_000)
    np.testing.assert_array_equal(
        perturb_noise("the middle 3 s").array, NOISE[RATE_HZ // 2 : -RATE_HZ // 2]
    )
    mp3_waveform = perturb_noise("MP3 at 64 kbit/s").array
    assert compute_power_db(mp3_waveform, 500, 8000) == pytest.approx(
        compute_power_db(NOISE, 500, 8000), abs=1.5
    )
    assert compute_power_db(mp3_waveform, 18_000) < compute_power_db(NOISE, 18_000) - 30

    soundfile.write(tmp_path / "echo.wav", [0.5, 0, 0.25], RATE_HZ)
    convolved_waveform = perturb_noise("given microphones", [tmp_path / "echo.wav"]).array[:, 0]
    expected = np.convolve(NOISE[:, 0], [2, 0, 1])[RATE_HZ // 10 : len(NOISE)] / 5**0.5
    np.testing.assert_allclose(convolved_waveform, expected, atol=2e-3)


def test_each_fold_model_scores_its_perturbed_test_set(clip_table, tmp_path, capsys):
    train_system("baseline", clip_table, run := tmp_path / "run", report=True, keep_level=True)
    assert run_command("robustness", run, "--conditions=gain,band") == 0
    reference_row, gain_row, *_ = rows = json.loads((run / "robustness.json").read_text())[
        "conditions"
    ]
    results = read_results(run)
    for key in ("accuracy", "log_loss", "accuracy_interval"):
        assert reference_row[key] == pytest.approx(results[key], abs=1e-4)
    max_probabilities = []
    for fold in read_run(run).folds:
        waveforms = [
            soundfile.read(clip_table.parent / clip.name)[0] * 10**0.75 for clip in fold.test.clips
        ]
        prediction = load_model(run, fold=fold.number).predict(waveforms, rate_hz=16_000)
        max_probabilities += list(prediction.probabilities.max(axis=1))
    assert gain_row["confidence"] == pytest.approx(np.mean(max_probabilities), abs=1e-3)
    assert gain_row["confidence"] != pytest.approx(reference_row["confidence"], abs=1e-3)
    texts = [(run / name).read_text() for name in ("report.html", "robustness.tsv")]
    texts += [(run / "figures/robustness.svg").read_text(), capsys.readouterr().out]
    assert len(rows) == 4 and all(row["name"] in text for row in rows for text in texts)

    overwrite_arguments = [
        *make_flags("baseline", clip_table, data__folds=1),
        "--workdir",
        run,
        "--overwrite",
    ]
    assert run_command(*overwrite_arguments, report=True) == 0
    assert not list(run.rglob("robustness*"))


def test_robustness_locates_clips_by_digest_and_rejects_missing_clips(
    get_trained_run, clip_table, tmp_path
):
    run = shutil.copytree(get_trained_run("baseline"), tmp_path / "run")
    (tmp_path / "moved").mkdir()
    for index, path in enumerate(clip_table.parent.rglob("*.wav")):
        shutil.copy(path, tmp_path / f"moved/{index}.wav")
    assert experiment.measure_robustness(run, str(tmp_path / "moved"), kinds=[])["clips"] == 36
    (tmp_path / "moved/0.wav").unlink()
    with pytest.raises(UserError, match="1 of the test clips are not in"):
        experiment.measure_robustness(run, str(tmp_path / "moved"))


def test_robustness_rejects_a_single_model_run(clip_table, tmp_path):
    train_system("baseline", clip_table, tmp_path, protocol__single_model=True, data__folds=1)
    with pytest.raises(UserError, match="no fold models"):
        experiment.measure_robustness(tmp_path)


def test_disk_full_at_any_write_preserves_previous_outputs(
    get_trained_run, tmp_path, monkeypatch, capsys
):
    def read_files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    def fsync_until_full(descriptor):
        if next(write_indices) >= failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")

    run = shutil.copytree(get_trained_run("baseline"), tmp_path / "run")
    assert run_command("robustness", run, "--conditions=gain") == 0
    (run / "review.tsv").write_text("a user's notes")
    old_files = read_files()
    monkeypatch.setattr(os, "fsync", fsync_until_full)
    for failing_index in itertools.count():  # noqa: B007
        write_indices = itertools.count()
        if run_command("robustness", run, "--conditions=length") == 0:
            break
        assert "is full" in capsys.readouterr().err
        assert read_files() == old_files
    assert failing_index >= 5
    new_files = read_files()
    assert new_files.keys() == old_files.keys()
    changed_names = {path.name for path in old_files if new_files[path] != old_files[path]}
    assert changed_names == {"robustness.json", "robustness.tsv", "robustness.svg", "report.html"}
