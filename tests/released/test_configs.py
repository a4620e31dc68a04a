"""The config keys of 0.3.0 still exist, and a copy of its `configs/` directory still trains."""

import json

import pytest

from asc_jax import load_model, settings
from tests.released import make_archive
from tests.released.archives import CONFIG_KEYS
from tests.runs.harness import read_predictions, run_command


@pytest.mark.parametrize("name", CONFIG_KEYS)
def test_built_in_config_and_released_copy_have_the_released_keys(get_release_directory, name):
    for source in (name, str(get_release_directory(2) / f"source/configs/{name}.py")):
        assert (
            set(CONFIG_KEYS[name]) - set(settings.list_keys(settings.load_config(source))) == set()
        )


@pytest.mark.parametrize(
    "run_name", ["baseline", "sys1", "svm", "frozen", "scenes_whisper", "student", "own_system"]
)
def test_copy_of_released_config_trains(get_release_directory, tmp_path, monkeypatch, run_name):
    """One config per system. The copy lacks every key that was added after the release."""
    release = get_release_directory(2)
    monkeypatch.chdir(tmp_path)
    make_archive.write_whisper_checkpoint(tmp_path / "whisper")
    config, flags = make_archive.get_training_flags(
        run_name, make_archive.write_training_data(tmp_path)
    )
    flags = [flag.replace("=runs/", f"={release}/") for flag in flags]  # the student's teacher
    path = release / "source" / (config if config.endswith(".py") else f"configs/{config}.py")
    assert run_command(f"--config={path}", *flags, "--workdir=run") == 0
    released_log_loss, log_loss = (
        json.loads((run / "results.json").read_text())["log_loss"]
        for run in (release / run_name, tmp_path / "run")
    )
    assert log_loss < 1.5 * released_log_loss + 0.2
    names, labels, _ = read_predictions(tmp_path / "run")
    assert load_model("run").predict(names).labels == labels
