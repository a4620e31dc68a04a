"""Converts what earlier releases wrote to the current formats, once, when it is loaded.

The strings here are data that those releases stored. They must not be reworded.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from asc_jax.storage import files
from asc_jax.storage.outcomes import EQUAL_WEIGHTS_NOTICE, OPTIMISTIC_NOTICE, SYNTHETIC_NOTICE

TIMELINE_PLOT_SIGNATURE = rb"(?=.*>top class<).*>probability, %<"
"""Recognises a timeline plot up to version 0.3.0, which has no ID."""

# By manifest. Runs have one from format 2, and comparisons and choices after version 0.3.0. A copy
# may also lack it. The review tables and `submission/output.csv` may be a user's, so are omitted.
_OUTPUT_NAME_PATTERNS = {
    ".asc-jax.files": (
        r"results\.json|scores\.npz|config\.json|(evaluation_)?predictions\.tsv|metrics\.jsonl"
        r"|report\.html|robustness\.(json|tsv)|submission/dcase_(labels\.txt|probabilities\.csv)"
        r"|model/(part-\d+/)*(model\.json|assets\.npz|fold-\d+\.npz)"
        r"|figures/((evaluation_)?confusion|confusion_grid|reliability|training|duplication"
        r"|input_influence|layers|f_measure|cumulative|fusion|taps|robustness)\.svg"
    ),
    ".asc-jax.comparison.files": (
        r"comparison(\.(html|json|tsv)|_(accuracy|evaluation|(poolings|classifiers)_\d+"
        r"|f_measure|cumulative|(evaluation_)?fusion)\.svg)"
    ),
    ".asc-jax.choice.files": r"choice\.(html|json|tsv)",
}
# Fusion, evaluation and comparison merge the notices of old and new runs by their text.
_CURRENT_NOTICES = {
    "These scenes are synthetic. The scores say nothing about real recordings.": SYNTHETIC_NOTICE,
    "The scored fold steered training, as in the paper, so fold scores are optimistic.": (
        OPTIMISTIC_NOTICE
    ),
    "The fused runs share no held-out tuning clips, so their weights are equal.": (
        EQUAL_WEIGHTS_NOTICE
    ),
}
_LEAKAGE_SENTENCE = "The folds are used as given, so the score may be optimistic."


def infer_manifest(directory: Path, manifest_file: str) -> list[str]:
    """Returns the names that `manifest_file` would list, had an earlier release written it."""
    if manifest_file not in _OUTPUT_NAME_PATTERNS:
        return []
    globs = ("*", "figures/*", "submission/*", "model/**/*")
    paths = (path for glob in globs for path in directory.glob(glob) if path.is_file())
    names = (path.relative_to(directory).as_posix() for path in paths)
    output_names = list(filter(re.compile(_OUTPUT_NAME_PATTERNS[manifest_file]).fullmatch, names))
    # Every set of outputs includes JSON other than the optional `robustness.json`. Without any, the
    # matching files are a user's.
    has_json = any(".json" in name and name != "robustness.json" for name in output_names)
    return output_names if has_json else []


def has_legacy_label_checksum(text: str) -> bool:
    """Returns whether version 0.3.0 wrote this label text: it recorded a hash in the cache."""
    text_hash = hashlib.sha256(f"{text}\n".encode()).hexdigest()
    return (files.get_cache_directory() / "stages" / "labels" / text_hash[:32]).exists()


def upgrade_model_index(index: dict[str, Any]) -> dict[str, Any]:
    """Rewords the notices, and adds the key that 0.3.0 and earlier stored only as a notice."""
    notices = [_CURRENT_NOTICES.get(notice, notice) for notice in index["notices"]]
    return {"synthetic": SYNTHETIC_NOTICE in notices, **index, "notices": notices}


def upgrade_run_header(header: dict[str, Any]) -> dict[str, Any]:
    """Rewords the notices, and adds the directory and the keys that 0.3.0 stored as sentences."""
    metadata = header["facts"]
    metadata["notices"] = [_CURRENT_NOTICES.get(notice, notice) for notice in metadata["notices"]]
    derived_metadata = {
        "leakage_warnings": [text for text in metadata["warnings"] if _LEAKAGE_SENTENCE in text],
        "is_tau": metadata["layout"].startswith("TAU"),
    }
    return {"folder": None, **header, "facts": derived_metadata | metadata}


def upgrade_clip_table(table: dict[str, Any] | list[list[Any]]) -> dict[str, Any]:
    """Converts the rows of format 1, which have no paths, origins or user columns."""
    if isinstance(table, dict):
        return table
    default_row: list[Any] = [None] * 7 + [False, None, "", []]
    return {"rows": [row + default_row[len(row) :] for row in table], "cells": []}
