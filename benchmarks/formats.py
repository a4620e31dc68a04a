"""Measures how often a test clip's predicted label is unchanged by conversion to another format.

python -m benchmarks.formats TABLE RUN...
"""

import io
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr

from asc_jax import load_model
from asc_jax.storage.runs import read_run
from asc_jax.threads import map_with_prefetch

FORMATS = {
    "16-bit WAV": {"format": "WAV", "subtype": "PCM_16"},
    "24-bit WAV": {"format": "WAV", "subtype": "PCM_24"},
    "float WAV": {"format": "WAV", "subtype": "FLOAT"},
    "FLAC": {"format": "FLAC", "subtype": "PCM_16"},
    "upmixed to stereo": {"format": "WAV", "subtype": "FLOAT", "channels": 2},
    "48 kHz": {"format": "WAV", "subtype": "FLOAT", "rate_hz": 48000},
    "MP3, best quality": {"format": "MP3", "compression_level": 0},
}


def encode_formats(path: Path) -> list[io.BytesIO]:
    """Returns the clip in each format, clipped since decoded Ogg can exceed full scale."""
    samples, source_rate_hz = soundfile.read(path, always_2d=True)
    samples, files = samples.clip(-1, 32767 / 32768), []
    for format_options in FORMATS.values():
        options = dict(format_options)
        rate_hz, channel_count = options.pop("rate_hz", source_rate_hz), options.pop("channels", 1)
        waveform = np.tile(soxr.resample(samples, source_rate_hz, rate_hz), channel_count)
        files.append(io.BytesIO())
        soundfile.write(files[-1], waveform, rate_hz, **options)
        files[-1].seek(0)
    return files


def main(table_path: Path, *runs: Path) -> None:
    run_results: dict[Path, list[np.ndarray]] = {run: [] for run in runs}
    for fold in read_run(runs[0]).folds:
        paths = [table_path.parent / clip.name for clip in fold.test.clips]
        files = [file for files in map_with_prefetch(encode_formats, paths) for file in files]
        for run in runs:
            prediction = load_model(run, fold=fold.number).predict(files)
            run_results[run].append(prediction.probabilities.reshape(len(paths), len(FORMATS), -1))
    for run, fold_results in run_results.items():
        probabilities = np.concatenate(fold_results)
        reference = probabilities[:, [list(FORMATS).index("float WAV")]]
        agreement = (probabilities.argmax(axis=-1) == reference.argmax(axis=-1)).mean(axis=0)
        differences = np.abs(probabilities - reference).max(axis=-1)
        for index, name in enumerate(FORMATS):
            median, maximum = np.median(differences[:, index]), differences[:, index].max()
            print(
                f"{run.name}, {name}: {agreement[index]:.2%} of labels unchanged; "
                f"probability change: median {median:.1g}, maximum {maximum:.1g}"
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
