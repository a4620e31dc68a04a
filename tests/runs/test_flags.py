"""The flags that absl contributes to the command line."""

import pytest

from asc_jax import UserError
from asc_jax.cli import flags
from asc_jax.cli.data_commands import parse_data_options


def test_flagfile_is_equivalent_to_inline_flags(tmp_path):
    (tmp_path / "inner").write_text("--config.seed=3\n--workdir=a b\n")
    (tmp_path / "outer").write_text(
        f"# A comment.\n--config=sys1\n\n--config.train.epochs=2\n--flagfile={tmp_path}/inner\n"
    )
    expected = flags.parse_flags(
        ["--config=sys1", "--config.train.epochs=2", "--config.seed=4", "--workdir=a b"]
    )
    assert flags.parse_flags([f"--flagfile={tmp_path}/outer", "--config.seed=4"]) == expected
    assert (
        flags.parse_flags(["train", "--flagfile", f"{tmp_path}/outer", "--config.seed=4"])
        == expected
    )


def test_flagfile_is_accepted_between_positional_arguments(tmp_path):
    (tmp_path / "flags").write_text("--model=run\n--window_s=2\n")
    parsed_flags = flags.parse_flags(["predict", "a.wav", f"--flagfile={tmp_path}/flags", "-"])
    assert (parsed_flags.audio, parsed_flags.model.name, parsed_flags.window_s) == (
        ["a.wav", "-"],
        "run",
        2,
    )


@pytest.mark.parametrize("argument", ["--flagfile", "--flagfile=absent", "--flagfile=binary"])
def test_unreadable_flagfile_raises_user_error(tmp_path, monkeypatch, argument):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "binary").write_bytes(b"\x81\xff")
    with pytest.raises(UserError, match="cannot read --flagfile"):
        flags.parse_flags(["cache", argument])


def test_undefok_ignores_only_the_listed_flags():
    assert flags.parse_flags(["cache", "--undefok=old", "--old=1"]) == flags.parse_flags(["cache"])
    with pytest.raises(UserError, match=r"arguments: --other=1\. See `asc-jax cache --help`"):
        flags.parse_flags(["cache", "--undefok=old", "--old=1", "--other=1"])


@pytest.mark.parametrize("command", flags.COMMANDS)
def test_command_handler_is_importable(command):
    assert flags.COMMANDS[command].import_handler().__name__ == f"handle_{command}"


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("DATA --config.data.skip_bad_files", True),
        ("--config.data.skip_bad_files DATA", True),
        ("--config.data.skip_bad_files False DATA", False),
        ("--config.data.skip_bad_files --noconfig.data.skip_bad_files DATA", False),
        ("--noconfig.data.skip_bad_files --config.data.skip_bad_files --output=x DATA", True),
        ("--config.data.sheet Sheet1 --config.data.skip_bad_files DATA", True),
    ],
)
def test_boolean_override_follows_absl_conventions(arguments, expected):
    parsed_flags = flags.parse_flags(["inspect", *arguments.split()])
    assert parsed_flags.data == "DATA"
    assert parse_data_options(parsed_flags.overrides).skip_bad_files is expected


@pytest.mark.parametrize(
    "argument, message",
    [
        ("--noconfig.data.find_copies=True", "takes no value"),
        ("--noconfig.data.fold_count", "needs a value"),
        ("--config.data.sheet", "needs a value"),
    ],
)
def test_boolean_syntax_is_rejected_where_it_does_not_apply(argument, message):
    with pytest.raises(UserError, match=message):
        parse_data_options(flags.parse_flags(["inspect", "DATA", argument]).overrides)
