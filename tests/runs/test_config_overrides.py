"""Config files and overrides: types, unused keys and error messages."""

import shutil
from pathlib import Path

import pytest

from asc_jax import UserError, settings
from tests.runs.harness import ROOT, replace_in_file, run_command


@pytest.mark.parametrize(
    "key, text, expected",
    [
        ("data.folds", "2", (2,)),
        ("data.folds", "(1, 2)", (1, 2)),
        ("data.folds", "[1,2]", (1, 2)),
        ("layerwise.layers", "conv3,p-conv4", ("conv3", "p-conv4")),
        ("layerwise.layers", "('conv3',)", ("conv3",)),
        ("protocol.refit", "false", False),
        ("svm.iterations", "1e3", 1000),
        ("data.tuning_share", "1", 1.0),
        ("data.source", "007", "007"),
    ],
)
def test_override_converts_text_to_the_type_of_the_key(key, text, expected):
    actual = settings.apply_overrides(settings.load_config("layerwise"), {key: text})[key]
    assert (actual, type(actual)) == (expected, type(expected))


def test_overriding_backbone_name_replaces_the_backbone_keys():
    config = settings.apply_overrides(settings.load_config("scenes"), {"backbone.name": "soundnet"})
    assert config.backbone.rate_hz == 44_100
    with pytest.raises(UserError, match=r"backbone\.rate_hz is not a key"):
        settings.apply_overrides(config, {"backbone.name": "whisper", "backbone.rate_hz": "8000"})


@pytest.mark.parametrize(
    "arguments, key, reason",
    [
        ("--config=sys4", "network.layers=2", "network.kind is resnet"),
        ("--config=sys1", "network.blocks=2", "network.kind is mlp"),
        ("--config=sys1 --config.network.inputs=mel", "train.ivector_noise=1", "inputs is mel"),
        ("--config=sys3 --config.protocol.tune_on=test", "protocol.refit=1", "tune_on is test"),
        ("--config=layerwise", "dlsi.atoms=2", "classifier is svm"),
        ("--config=whisper", "svm.degrees=2", "kernel is rbf"),
        ("--config=layerwise_src", "svm.kernel=rbf", "classifier is src"),
    ],
)
def test_unused_override_is_rejected(arguments, key, reason, capsys):
    assert run_command(*arguments.split(), f"--config.{key}") == 1
    message = capsys.readouterr().err
    assert f"config.{key.partition('=')[0]} has no effect" in message and reason in message


def test_reproduce_rejects_an_override_that_no_system_uses(capsys):
    flags = ("reproduce", "jung2017", "--config.network.layers=2")
    assert run_command(*flags, "--config.network.kind=resnet") == 1
    assert "no system of this paper reads the key config.network.layers" in capsys.readouterr().err


def test_copied_config_imports_its_base_from_the_same_directory(tmp_path):
    directory = shutil.copytree(ROOT / "configs", tmp_path / "configs")
    replace_in_file(directory / "sys1.py", "DualInputNetwork()", "DualInputNetwork(width=7)")
    assert settings.load_config("sys4").network.width == 512
    assert settings.load_config(str(directory / "sys4.py")).network.width == 7
    assert settings.load_config("sys4").network.width == 512


@pytest.mark.parametrize(
    "old_text, new_text, cause",
    [
        ("config = layerwise.get_config()", "config = 1 / 0", "ZeroDivisionError"),
        ("config = layerwise.get_config()", "config = = 0", "SyntaxError"),
        ('kernel = weights["kernel"]', 'kernel = np.load("absent.npy")', "absent.npy"),
    ],
)
def test_error_in_user_code_reports_file_and_line(old_text, new_text, cause, tmp_path, capsys):
    path = Path(shutil.copy(ROOT / "examples/own_backbone.py", tmp_path))
    replace_in_file(path, old_text, new_text)
    line_number = path.read_text().partition(new_text)[0].count("\n") + 1
    assert run_command("--config", path, "--workdir", tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert f"{path}, line {line_number}: " in message and cause in message


def test_train_rejects_an_unknown_key_in_a_config_file(tmp_path, capsys):
    path = tmp_path / "custom.py"
    path.write_text(
        "from asc_jax.configs import sys2\ndef get_config():\n"
        "    config = sys2.get_config()\n    config.train.epoch = 3\n    return config\n"
    )
    assert run_command("--config", path) == 1
    assert '"epoch"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "config_name, key, expected_key",
    [
        ("sys4", "train.learning_rate", "train.rate"),
        ("sys4", "train.learning_rat", "train.rate"),
        ("sys4", "lr", "train.rate"),
        ("mobile", "train.rate", "train.learning_rate"),
        ("sys4", "data.validation_fraction", "data.tuning_share"),
        ("sys4", "train.dropout", "network.dropout"),
        ("sys4", "alpha", "balancing.alpha"),
        ("sys4", "Train.Epochs", "train.epochs"),
        ("sys4", "ubm.n_components", "ubm.components"),
        ("mobile", "data.sample_rate", "features.rate_hz"),
    ],
)
def test_unknown_key_error_suggests_a_synonym(config_name, key, expected_key):
    with pytest.raises(UserError, match=rf"Did you mean config\.{expected_key}\?"):
        settings.apply_overrides(settings.load_config(config_name), {key: "1"})


def test_config_file_receives_the_text_after_the_colon(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(
        "from asc_jax.configs import sys2\ndef get_config(name):\n"
        "    config = sys2.get_config()\n    config.name = name\n    return config\n"
    )
    for argument in ("small", "", "width=4,data=C:/clips"):
        assert settings.load_config(f"{path}:{argument}").name == argument
    with pytest.raises(UserError, match=r"get_config\(name\).*custom\.py:ARGUMENT passes one"):
        settings.load_config(str(path))
    with pytest.raises(UserError, match="too many positional arguments"):
        settings.load_config(f"{ROOT}/configs/sys4.py:small")
    with pytest.raises(UserError, match="the config sys4 takes no argument"):
        settings.load_config("sys4:small")


def test_config_name_with_a_leading_tilde_is_reported_as_missing():
    with pytest.raises(UserError, match="there is no config '~draft"):
        settings.load_config("~draft.py")
