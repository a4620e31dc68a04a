"""Declares the commands and parses their flags. Handlers are imported lazily, so `--help` is fast.

To add a command, decorate a function that adds its flags with `_register_command`.
"""

import argparse
import pkgutil
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from absl.flags import FLAGS, Error as FlagsError, argparse_flags

from asc_jax import __version__
from asc_jax.errors import UserError

DESCRIPTION = """Acoustic scene classification: predict the type of environment of a recording.

Without a command, trains and evaluates a system:

  asc-jax --config=sys4                                  on the built-in synthetic data set
  asc-jax --config=sys1 --config.data.source=DATA --workdir=RUN

Configs: scenes, ast, mobile, sys1 to sys4, layerwise, layerwise_src, layerwise_dlsi, whisper,
baseline, finetune, soundnet_end_to_end, or a Python file.
Any key can be overridden, as in --config.train.epochs=5.
DATA is a table of clips, a directory with one subdirectory per class, or a public data set's name
or directory. `asc-jax COMMAND --help` lists a command's flags."""

_OVERRIDE_PREFIX, _NEGATED_OVERRIDE_PREFIX = "--config.", "--noconfig."
_GRID_SEPARATOR = re.compile(r",(?![^()\[\]]*[)\]])")  # a comma outside brackets
_DATA_HELP = "table of clips, directory of class directories, or public data set; or A,B"
_AUDIO_OR_TABLE_HELP = "audio files, directories, or tables of clips"
_WEIGHTS_EPILOG = "YAMNet's weights are downloaded, unless --config.backbone.weights=FILE is set."

type _FlagAdder = Callable[[argparse.ArgumentParser], None]


class Command(NamedTuple):
    summary: str
    handler_path: str  # `module:function`, relative to `asc_jax.cli`
    accepts_overrides: bool  # whether it takes `--config.KEY=VALUE` flags
    add_flags: _FlagAdder

    def import_handler(self) -> Callable[[argparse.Namespace], int | None]:
        """Returns the function that runs the command and returns its exit status, or None for 0."""
        return pkgutil.resolve_name(f"asc_jax.cli.{self.handler_path}")


COMMANDS: dict[str, Command] = {}


class _Parser(argparse_flags.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        options |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`. {self.epilog or ''}".rstrip())


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, plus `command` and `overrides`, which is a `settings.Overrides`."""
    arguments, overrides = _split_overrides(_expand_flag_files(arguments))
    parser, command_parsers = _build_parsers()
    global_flags = "-h", "--help", "--helpfull", "--version"
    if not arguments:
        arguments = ["train"] if overrides else ["--help"]
    elif arguments[0].startswith("-") and arguments[0] not in global_flags:
        arguments.insert(0, "train")
    if (command := arguments[0]) in command_parsers:
        flags = _parse_command_flags(command_parsers[command], arguments[1:])
    else:
        flags = parser.parse_args(arguments)
    if overrides and not COMMANDS[command].accepts_overrides:
        raise UserError(f"{command} takes no {_OVERRIDE_PREFIX}KEY flags. Remove them.")
    flags.command, flags.overrides = command, overrides
    return flags


def _expand_flag_files(arguments: Sequence[str]) -> list[str]:
    """Replaces each `--flagfile=FILE` with the file's lines, which may include overrides."""
    try:
        return FLAGS.read_flags_from_files(arguments)
    except (FlagsError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read --flagfile: {str(error).removeprefix('ERROR:: ')}") from error


def _parse_command_flags(parser: _Parser, arguments: Sequence[str]) -> argparse.Namespace:
    flags, unknown_arguments = parser.parse_known_intermixed_args(arguments)
    # Intermixed parsing bypasses absl's `parse_known_args`, which implements --undefok.
    undefok_flag = f"--undefok={vars(flags).pop('undefok', '')}"
    _Parser(prog=parser.prog, epilog=parser.epilog).parse_args([undefok_flag, *unknown_arguments])
    return flags


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str | bool]]:
    """Returns the arguments without the `--config.KEY` flags, and those flags' values by key."""
    overrides: dict[str, str | bool] = {}
    regular_arguments, queue = [], list(arguments)
    while queue:
        argument = queue.pop(0)
        key, separator, value = argument.partition(".")[2].partition("=")
        if argument.startswith(_NEGATED_OVERRIDE_PREFIX):
            if separator:
                raise UserError(f"{argument} takes no value. Write --noconfig.{key}.")
            overrides[key] = False
        elif not argument.startswith(_OVERRIDE_PREFIX):
            regular_arguments.append(argument)
        elif separator:
            overrides[key] = value
        else:
            overrides[key] = queue.pop(0) if queue and _is_value(key, queue[0]) else True
    return regular_arguments, overrides


def _is_value(key: str, next_argument: str) -> bool:
    from asc_jax import settings  # imports ml_collections, which `--help` does not need

    return not next_argument.startswith("--") and settings.expects_value(key, next_argument)


def _build_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="asc-jax", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary = command.summary
        command.add_flags(subparsers.add_parser(name, help=summary, description=summary))
    return parser, subparsers.choices


def _parse_path(text: str) -> Path:
    from asc_jax.storage.files import to_local_path  # imports NumPy, which `--help` does not need

    try:
        return to_local_path(text)
    except UserError as error:  # argparse would discard the message of a ValueError.
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def _parse_grid_axis(text: str) -> tuple[str, list[str]]:
    key, separator, values = text.partition("=")
    if not (key and separator):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=V1,V2, as in balancing.alpha=0,100")
    texts = [value.strip() for value in _GRID_SEPARATOR.split(values)]
    return key.strip().removeprefix("config."), texts


def _register_command(
    name: str, module_name: str, summary: str, *, accepts_overrides: bool = False
) -> Callable[[_FlagAdder], _FlagAdder]:
    """Registers the command `name`, which runs `handle_NAME` in the `cli` module `module_name`."""
    handler_path = f"{module_name}:handle_{name}"

    def register_flags(add_flags: _FlagAdder) -> _FlagAdder:
        COMMANDS[name] = Command(summary, handler_path, accepts_overrides, add_flags)
        return add_flags

    return register_flags


@_register_command(
    "train",
    "run_commands",
    "train, evaluate and save a system (the default command)",
    accepts_overrides=True,
)
def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Set the data with --config.data.source=DATA, and any key with --config.KEY."
    _add_config_flag(parser)
    _add_workdir_flags(parser, "runs/NAME")
    parser.add_argument("--job", type=int, metavar="FOLD", help="train only this fold (job arrays)")
    _add_device_flag(parser)
    add_flag = parser.add_argument_group("multi-host training").add_argument
    add_flag("--distributed", action="store_true", help="detect the cluster: Slurm, MPI or TPU")
    add_flag("--coordinator", metavar="HOST:PORT", help="address of process 0, on other clusters")
    add_flag("--processes", type=int, metavar="N", help="total number of processes")
    add_flag("--process_id", type=int, metavar="K", help="index of this process, from 0")


@_register_command(
    "sweep",
    "run_commands",
    "train a grid of config values with several seeds, and compare them",
    accepts_overrides=True,
)
def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any --config.KEY=VALUE applies to every run."
    _add_config_flag(parser)
    add_flag = parser.add_argument
    grid_help = "a config key and its values; repeat it for each key"
    add_flag("--grid", action="append", type=_parse_grid_axis, metavar="KEY=V1,V2", help=grid_help)
    add_flag("--seeds", type=int, default=1, metavar="N", help="seeds per grid point; default: 1")
    _add_path_flag(parser, "--workdir", "DIR", "for the runs and their comparison", required=True)
    metric_help = "validation metric that selects the best row; default: %(default)s"
    add_flag("--by", choices=("accuracy", "log_loss"), default="accuracy", help=metric_help)
    add_flag("--job", type=int, metavar="N", help="train only run N, from 1 (job arrays)")
    add_flag("--dry_run", action="store_true", help="list the job numbers and runs, and exit")
    add_flag("--overwrite", action="store_true", help="replace runs whose inputs have changed")
    _add_device_flag(parser)


@_register_command(
    "inspect",
    "data_commands",
    "list a data set's clips, classes, folds and problems",
    accepts_overrides=True,
)
def _add_inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_path_flag(parser, "--output", "FILE.json", "also write the result as JSON")


@_register_command("predict", "inference_commands", "predict the class of each recording or window")
def _add_predict_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With --window_s, - as AUDIO reads live WAV or raw PCM from standard input."
    _add_audio_flags(parser)
    _add_model_flags(parser, required=True)
    parser.add_argument("--window_s", type=float, help="predict a timeline with this window length")
    parser.add_argument("--hop_s", type=float, help="step between windows; default: --window_s")
    _add_path_flag(parser, "--output", "FILE.tsv", "prediction table; default: standard output")
    _add_path_flag(parser, "--plots", "DIR", "for timeline plots; default: next to --output")
    segments_help = "write the smoothed timeline as Audacity labels; a directory for several files"
    _add_path_flag(parser, "--segments", "FILE.txt", segments_help)
    smoothing_help = "penalty for each label change, in seconds; larger values give fewer segments"
    parser.add_argument("--smoothing_s", type=float, help=smoothing_help)
    parser.add_argument("--unknown", metavar="LABEL", help="label for out-of-distribution audio")
    parser.add_argument("--ood_score", action="store_true", help="add an out-of-distribution score")
    report_help = "write one page of each class by hour and day"
    _add_path_flag(parser, "--report", "FILE.html", report_help)
    add_flag = parser.add_argument_group("clock times, from metadata or file names").add_argument
    add_flag("--clock_time", action="store_true", help="add each row's start time to the table")
    add_flag("--time_format", metavar="FORMAT", help="of file names, as in %%y%%m%%d_%%H%%M%%S")
    add_flag("--recorder_time_zone", metavar="ZONE", help="of start times that state no zone")
    add_flag("--time_zone", metavar="ZONE", help="to display: UTC, UTC+2 or Europe/Helsinki")
    add_flag = parser.add_argument_group("raw PCM on standard input (set all three)").add_argument
    add_flag("--raw_format", help="U8, S16_LE, S24_3LE, S32_LE, FLOAT_LE or FLOAT64_LE")
    add_flag("--raw_rate_hz", type=int, metavar="HZ", help="sample rate")
    add_flag("--raw_channels", type=int, metavar="N", help="number of interleaved channels")


@_register_command(
    "evaluate", "run_commands", "evaluate a saved model on a new data set", accepts_overrides=True
)
def _add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_model_flags(parser, required=True)
    _add_workdir_flags(parser, "runs/evaluation")


@_register_command(
    "embed",
    "inference_commands",
    "write embeddings: pooled layer outputs or i-vectors",
    accepts_overrides=True,
)
def _add_embed_flags(parser: argparse.ArgumentParser) -> None:
    _add_audio_flags(parser, _AUDIO_OR_TABLE_HELP)
    _add_model_flags(parser, required=False)
    parser.add_argument("--config", help="config with a pretrained backbone, instead of --model")
    _add_path_flag(parser, "--index", "INDEX", "write this index's vectors, instead of --model")
    parser.add_argument("--window_s", type=float, help="write one row per window of this length")
    _add_path_flag(parser, "--output", "FILE.npz", "NumPy archive to write", required=True)


@_register_command(
    "tag",
    "index_commands",
    "list the AudioSet classes in each recording or window",
    accepts_overrides=True,
)
def _add_tag_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _WEIGHTS_EPILOG
    _add_audio_flags(parser, _AUDIO_OR_TABLE_HELP)
    parser.add_argument("--window_s", type=float, help="tag each window of this length")
    parser.add_argument("--count", type=int, default=5, help="tags per clip; default: %(default)s")
    _add_path_flag(parser, "--output", "FILE.tsv", "table of tags; default: standard output")
    _add_device_flag(parser)


@_register_command(
    "index",
    "index_commands",
    "create or update an index of unlabelled recordings",
    accepts_overrides=True,
)
def _add_index_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _WEIGHTS_EPILOG
    _add_audio_flags(parser, _AUDIO_OR_TABLE_HELP)
    _add_path_flag(parser, "--workdir", "INDEX", "directory of the index", required=True)
    parser.add_argument("--window_s", type=float, help="window length of a new index; default: 10")
    _add_device_flag(parser)


@_register_command(
    "search", "index_commands", "find indexed windows by example or by AudioSet class"
)
def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    _add_window_table_flags(parser)
    query_flags = parser.add_mutually_exclusive_group(required=True)
    query_flags.add_argument("--audio", type=_parse_path, metavar="FILE", help="the example")
    query_flags.add_argument("--tag", metavar="NAME", help="an AudioSet class, such as Dog")
    parser.add_argument("--start_s", type=float, help="start of the example within --audio")
    parser.add_argument("--end_s", type=float, help="end of the example within --audio")
    parser.add_argument("--channel", type=int, metavar="N", help="channel of --audio, from 1")
    quota_help = "results from one recording, while others match; default: a fifth of --count"
    parser.add_argument("--max_per_recording", type=int, metavar="N", help=quota_help)


@_register_command("suggest", "index_commands", "choose the indexed windows to label next")
def _add_suggest_flags(parser: argparse.ArgumentParser) -> None:
    _add_window_table_flags(parser)
    _add_path_flag(parser, "--labels", "TABLE", "the clips labelled so far")
    random_help = "fraction drawn at random, to measure accuracy; default: %(default)s"
    parser.add_argument("--random_fraction", type=float, default=0.1, help=random_help)
    parser.add_argument("--seed", type=int, default=0, help="random seed; default: %(default)s")


@_register_command(
    "label", "index_commands", "label windows, or review a run's labels, in a browser"
)
def _add_label_flags(parser: argparse.ArgumentParser) -> None:
    index_help = "directory of an index; optional if --labels is a run's review.tsv"
    _add_path_flag(parser, "index", "INDEX", index_help, nargs="?")
    _add_path_flag(parser, "--labels", "TABLE", "table to create or extend", required=True)
    parser.add_argument("--port", type=int, default=0, help="loopback port; default: a free one")


@_register_command(
    "robustness", "run_commands", "evaluate a run under perturbations such as gain and microphone"
)
def _add_robustness_flags(parser: argparse.ArgumentParser) -> None:
    _add_path_flag(parser, "run", "RUN", "directory of a finished run")
    parser.add_argument("data", nargs="?", metavar="DATA", help="default: the run's data.source")
    _add_path_flag(parser, "--responses", "DIR", "directory of microphone impulse responses")
    parser.add_argument(
        "--conditions",
        default="gain,microphone,noise,band,coding,length",
        help="comma-separated perturbation types; default: %(default)s",
    )
    _add_device_flag(parser)


@_register_command("export", "inference_commands", "export a model to ONNX, to run without JAX")
def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser, required=True)
    parser.add_argument("--window_s", type=float, help="input length; default: the training clips'")
    parser.add_argument("--rate_hz", type=int, help="input sample rate; default: the model's")
    batch_help = "add a leading axis of any size to the input and the outputs"
    parser.add_argument("--batch_axis", action="store_true", help=batch_help)
    _add_path_flag(parser, "--output", "FILE.onnx", "ONNX file to write", required=True)


@_register_command(
    "compare", "run_commands", "compare runs, with confidence intervals", accepts_overrides=True
)
def _add_compare_flags(parser: argparse.ArgumentParser) -> None:
    _add_path_flag(parser, "runs", "RUN", "directories of finished runs", nargs="+")
    selection_help = "select a run on the validation sets, and report only its test scores"
    parser.add_argument("--choose", action="store_true", help=selection_help)
    parser.add_argument(
        "--by", choices=("accuracy", "log_loss"), help="metric for --choose; default: accuracy"
    )
    labels_help = "score all runs against the labels of this run or data set"
    parser.add_argument("--labels", metavar="RUN_OR_DATA", help=labels_help)
    _add_path_flag(parser, "--workdir", "DIR", "default: runs/comparison, or runs/choice")


@_register_command("fuse", "run_commands", "combine runs into one by late fusion")
def _add_fuse_flags(parser: argparse.ArgumentParser) -> None:
    _add_path_flag(parser, "runs", "RUN", "directories of finished runs", nargs="+")
    parser.add_argument(
        "--weights", choices=("learned", "equal"), default="learned", help="default: %(default)s"
    )
    _add_workdir_flags(parser, "runs/fused")


@_register_command(
    "reproduce", "run_commands", "train and compare all systems of a paper", accepts_overrides=True
)
def _add_reproduce_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paper", choices=("jung2017", "singh2018"))
    parser.add_argument("data", nargs="?", metavar="DATA", help="default: the paper's data set")
    _add_path_flag(parser, "--workdir", "DIR", "output directory; default: runs/PAPER")
    _add_device_flag(parser)


@_register_command("download", "data_commands", "download a public data set or pretrained weights")
def _add_download_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="for example esc10, tut2017 or yamnet")


@_register_command("selftest", "run_commands", "compare training on an accelerator with the CPU")
def _add_selftest_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="default: every system")
    _add_device_flag(parser)


@_register_command("cache", "data_commands", "show or clear the cache")
def _add_cache_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete everything except downloads")


def _add_path_flag(
    parser: argparse.ArgumentParser, name: str, metavar: str, help_text: str, **options: Any
) -> None:
    parser.add_argument(name, type=_parse_path, metavar=metavar, help=help_text, **options)


def _add_config_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "built-in config name, FILE.py, or FILE.py:ARGUMENT"
    parser.add_argument("--config", required=True, help=help_text)


def _add_window_table_flags(parser: argparse.ArgumentParser) -> None:
    _add_path_flag(parser, "index", "INDEX", "directory of an index")
    parser.add_argument("--count", type=int, default=20, help="windows; default: %(default)s")
    _add_path_flag(parser, "--output", "FILE.tsv", "table of clips; default: standard output")


def _add_audio_flags(
    parser: argparse.ArgumentParser, help_text: str = "audio files or directories"
) -> None:
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help=help_text)
    parser.add_argument("--channel", type=int, metavar="N", help="use only this channel, from 1")


def _add_workdir_flags(parser: argparse.ArgumentParser, default: str) -> None:
    _add_path_flag(parser, "--workdir", "RUN", f"output directory; default: {default}")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --workdir")


def _add_model_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    _add_path_flag(parser, "--model", "RUN", "directory of a run or its model", required=required)
    parser.add_argument("--fold", type=int, help="use only this fold's model")
    _add_device_flag(parser)


def _add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require_device", choices=("cpu", "gpu", "tpu"), help="fail if JAX uses another backend"
    )
