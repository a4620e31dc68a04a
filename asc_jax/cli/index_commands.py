"""The commands for unlabelled recordings: `index`, `tag`, `search`, `suggest` and `label`."""

import argparse
from collections.abc import Mapping

from asc_jax import index as indexing
from asc_jax.errors import UserError
from asc_jax.index.label_table import WINDOW_TABLE, print_windows
from asc_jax.progress import logger
from asc_jax.storage import commit
from asc_jax.storage.tables import (
    escape_formula,
    format_time_cell,
    make_row_writer,
    open_output_table,
)

_WEIGHTS_KEY = "backbone.weights"
_TAG_COLUMNS = ("filename", "start_s", "end_s", "tag", "score")
_TAG_TABLE = commit.FileType.from_signature(
    "table of tags", "\t".join(_TAG_COLUMNS).encode() + b"\n", allows_stream=True
)


def handle_index(flags: argparse.Namespace) -> int:
    """Returns 1 if a recording is unreadable."""
    weights = _get_weights(flags.overrides)
    _configure_jax(flags)
    index, new_window_count, errors = indexing.build_index(
        flags.audio, flags.workdir, window_s=flags.window_s, channel=flags.channel, weights=weights
    )
    print(
        f"Index {flags.workdir}. Recordings: {len(index.recordings):,}. Windows of "
        f"{index.settings.window_s:g} s: {len(index):,}, of which {new_window_count:,} are new."
    )
    if errors:
        logger.error("Recordings that could not be read, and are not indexed: %d.", len(errors))
    return 1 if errors else 0


def handle_tag(flags: argparse.Namespace) -> None:
    weights = _get_weights(flags.overrides)
    commit.require_replaceable_path(flags.output, _TAG_TABLE, "--output")
    _configure_jax(flags)
    options = {"window_s": flags.window_s, "count": flags.count, "channel": flags.channel}
    results = indexing.tag_audio(flags.audio, weights=weights, **options)
    with open_output_table(flags.output) as stream:
        write_row = make_row_writer(stream)
        write_row(_TAG_COLUMNS)
        for name, start_s, end_s, scores in results:
            time_cells = format_time_cell(start_s), format_time_cell(end_s)
            for tag, score in scores.items():
                write_row([escape_formula(name), *time_cells, escape_formula(tag), f"{score:.4f}"])


def handle_search(flags: argparse.Namespace) -> None:
    index = _load_index(flags)
    commit.require_replaceable_path(flags.output, WINDOW_TABLE, "--output")
    if flags.audio is not None:
        _configure_jax(flags)
    names = "audio", "tag", "count", "max_per_recording", "start_s", "end_s", "channel"
    windows = indexing.search_index(index, **{name: getattr(flags, name) for name in names})
    _output_windows(windows, flags)


def handle_suggest(flags: argparse.Namespace) -> None:
    index = _load_index(flags)
    commit.require_replaceable_path(flags.output, WINDOW_TABLE, "--output")
    options = {"random_fraction": flags.random_fraction, "seed": flags.seed}
    _output_windows(indexing.suggest_windows(index, flags.count, flags.labels, **options), flags)


def handle_label(flags: argparse.Namespace) -> None:
    index = None if flags.index is None else _load_index(flags)
    url, http_server = indexing.create_label_server(index, flags.labels, port=flags.port)
    print(url, flush=True)
    logger.info("Open that address. Labels are saved to %s. Ctrl-C stops the server.", flags.labels)
    http_server.serve_forever()  # It returns after Ctrl-C.


def _load_index(flags: argparse.Namespace) -> indexing.Index:
    index = indexing.load_index(flags.index)
    for notice in index.settings.notices:
        logger.warning("%s", notice)
    return index


def _configure_jax(flags: argparse.Namespace) -> None:
    from asc_jax.cli import runtime  # `suggest`, `label` and `search --tag` do not import JAX.

    runtime.configure_jax(flags)


def _get_weights(overrides: Mapping[str, str | bool]) -> str | None:
    if unknown_keys := sorted(overrides.keys() - {_WEIGHTS_KEY}):
        raise UserError(
            f"--config.{unknown_keys[0]} does not apply to this command, whose only key is "
            f"--config.{_WEIGHTS_KEY}. Remove it."
        )
    if isinstance(weights := overrides.get(_WEIGHTS_KEY), bool):
        raise UserError(f"config.{_WEIGHTS_KEY} needs a value, as in --config.{_WEIGHTS_KEY}=FILE.")
    return weights


def _output_windows(windows: list[indexing.Window], flags: argparse.Namespace) -> None:
    with open_output_table(flags.output) as stream:
        print_windows(windows, stream)
    if len(windows) < flags.count:
        logger.warning("--count is %d, but only %d windows qualify.", flags.count, len(windows))
    if flags.output:
        logger.info("Wrote %s. With its label column filled in, it is a data set.", flags.output)
