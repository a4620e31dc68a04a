import runpy
from pathlib import Path

import numpy as np
import soundfile

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/soundnet_sklearn.py"


def test_soundnet_sklearn_example_classifies_two_tones(tmp_path, capsys):
    rng, times_s = np.random.default_rng(0), np.arange(4000) / 16_000
    for frequency_hz in (300, 3000):
        (tmp_path / str(frequency_hz)).mkdir()
        for index in range(5):
            noise = rng.normal(0, 0.02, len(times_s))
            waveform = 0.3 * np.sin(2 * np.pi * frequency_hz * times_s) + noise
            soundfile.write(tmp_path / f"{frequency_hz}/{index}.wav", waveform, 16_000)
    runpy.run_path(str(EXAMPLE_PATH))["main"]("random", str(tmp_path))
    assert capsys.readouterr().out == "accuracy 100.0% over 5 folds of 10 clips\n"
