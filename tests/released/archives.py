"""The archives from `make_archive.py`: format 1 from commit c64337c, format 2 from 87e099c."""

import json
import zipfile
from pathlib import Path

from tests.released import make_archive

VERSIONS = (1, 2)


def get_archive_path(version):
    return Path(__file__).with_name(f"format-{version}.zip")


def read_member(version, name):
    with zipfile.ZipFile(get_archive_path(version)) as archive:
        return archive.read(name).decode()


PREDICTIONS = {
    version: json.loads(read_member(version, make_archive.PREDICTIONS_FILENAME))
    for version in VERSIONS
}
"""The `probabilities` and the `familiar` flags of the probes, by format and run name."""
RUNS = [(version, name) for version in VERSIONS for name in PREDICTIONS[version]]
CONFIG_KEYS = json.loads(read_member(2, "config_keys.json"))
"""The dotted keys of 0.3.0's built-in configs, by config name."""
