"""Measures a run's robustness by rescoring its test clips under perturbations."""

import functools
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.fft
import soundfile

from asc_jax.analysis.comparison import compare_conditions
from asc_jax.analysis.records import Robustness
from asc_jax.backbones.batching import map_batched, run_batched, to_batchable
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.reading import AudioSource, probe_audio, read_waveform
from asc_jax.data.corpus import FILE_DIGEST_LENGTH, Clip, DataOptions, format_names
from asc_jax.data.file_checks import check_files
from asc_jax.data.sources import layouts
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.errors import UserError, require_choice
from asc_jax.features import microphones
from asc_jax.inference import ensemble
from asc_jax.progress import track_progress
from asc_jax.report.page import write_report
from asc_jax.report.tables import write_robustness_tables
from asc_jax.storage import commit, models, runs, workdirs
from asc_jax.storage.files import to_local_path
from asc_jax.storage.outcomes import NO_TEST_SET_NOTICE, FoldOutcome, ScoredClip, Scores
from asc_jax.systems.conditioning import make_reader

PERTURBATION_KINDS = ("gain", "microphone", "noise", "band", "coding", "length")
_MAX_CLIP_S = 600  # A perturbed clip is held in memory, so longer ones are truncated.
_MAX_RESPONSE_S = 10
_TRANSIENT_S = 0.1
_MP3_KBPS = 64


class Perturbation(NamedTuple):
    """A test condition. `kind` and `name` are stored in `robustness.json`."""

    kind: str
    name: str
    # From a `[samples, channels]` waveform, its sample rate and the clip's random generator.
    apply: Callable[[np.ndarray, int, np.random.Generator], Samples]


_IDENTITY = Perturbation(
    "none", "as recorded", lambda waveform, rate_hz, _: Samples(waveform, rate_hz)
)


def measure_robustness(
    run: Path | str,
    data: str | None = None,
    *,
    responses: Path | str | None = None,
    kinds: Collection[str] = PERTURBATION_KINDS,
) -> Robustness:
    """Rescores each fold's test set under perturbations, with that fold's model.

    Adds `robustness.json`, its table and a section of the report to the run.

    Args:
      run: The directory of a finished run with one model per fold.
      data: A directory or table with the run's audio, which is matched by digest. The default is
        the run's `config.data.source`.
      responses: A directory of microphone impulse responses, for an additional condition.
      kinds: The perturbations to apply, from "gain", "microphone", "noise", "band", "coding" and
        "length".

    Returns:
      The contents of `robustness.json`.
    """
    workdir = to_local_path(run)
    for kind in kinds:
        require_choice("An entry of --conditions", kind, PERTURBATION_KINDS)
    if responses and "microphone" not in kinds:
        raise UserError("--responses has no effect unless --conditions includes microphone.")
    run_record, saved_model = runs.read_run(workdir), _read_fold_models(workdir)
    scores_mtime_ns = _get_scores_mtime_ns(workdir)
    response_paths = _find_impulse_responses(to_local_path(responses)) if responses else []
    test_clips = [clip for fold in run_record.folds for clip in fold.test.clips]
    files = _locate_audio_files(test_clips, saved_model, data)
    max_duration_s = max(
        (clip.end_s or files[_get_file_digest(clip)].duration_s) - (clip.start_s or 0)
        for clip in test_clips
    )
    model = ensemble.build_ensemble(saved_model)
    scores = {
        (perturbation.kind, perturbation.name): [
            _score_perturbed_fold(model, fold, files, perturbation) for fold in run_record.folds
        ]
        for perturbation in (_IDENTITY, *generate_perturbations(response_paths, max_duration_s))
        if perturbation is _IDENTITY or perturbation.kind in kinds
    }
    robustness = compare_conditions(run_record, scores)
    with workdirs.lock_workdir(workdir):
        if _get_scores_mtime_ns(workdir) != scores_mtime_ns:
            raise UserError(f"another run replaced {workdir} during the measurement. Run it again.")
        commit.finish_commit(workdir, commit.RUN_OUTPUTS)
        with commit.commit_directory(workdir, commit.ROBUSTNESS_OUTPUTS) as staging_directory:
            write_robustness_tables(staging_directory, robustness)
            write_report(workdir, staging_directory)
    return robustness


def generate_perturbations(
    responses: Sequence[AudioSource], max_duration_s: float
) -> Iterator[Perturbation]:
    """Yields the perturbations for clips up to `max_duration_s`, and for impulse `responses`."""
    for gain_db in (15, -10):
        yield Perturbation("gain", f"gain {gain_db:+} dB", functools.partial(_apply_gain, gain_db))
    yield Perturbation("microphone", "generated microphones", _apply_generated_response)

    @functools.cache
    def read_response(index: int, rate_hz: int) -> np.ndarray:
        return read_waveform(responses[index], rate_hz)[:, 0]

    def apply_response(waveform: np.ndarray, rate_hz: int, rng: np.random.Generator) -> Samples:
        response = read_response(int(rng.integers(len(responses))), rate_hz)
        return _convolve_response(response, waveform, rate_hz)

    if responses:
        yield Perturbation("microphone", "given microphones", apply_response)
    for snr_db in (20, 10):
        add_noise = functools.partial(_add_pink_noise, snr_db)
        yield Perturbation("noise", f"noise {snr_db} dB below", add_noise)
    yield Perturbation("band", "nothing above 4 kHz", _limit_bandwidth)
    yield Perturbation("coding", f"MP3 at {_MP3_KBPS} kbit/s", _transcode_mp3)
    for duration_s in (3, 1):
        if duration_s < max_duration_s:
            crop_centre = functools.partial(_crop_centre, duration_s)
            yield Perturbation("length", f"the middle {duration_s} s", crop_centre)


def _get_scores_mtime_ns(workdir: Path) -> int:
    return (commit.get_readable_directory(workdir) / runs.SCORES_FILE).stat().st_mtime_ns


def _read_fold_models(workdir: Path) -> models.SavedModel:
    if not (commit.get_readable_directory(workdir) / models.MODEL_DIRECTORY).is_dir():
        raise UserError(f"{workdir} contains no model. Pass the run that trained it.")
    model = models.read_model(workdir)
    if NO_TEST_SET_NOTICE in model.notices:
        raise UserError(
            f"{workdir} has no test set to perturb. {NO_TEST_SET_NOTICE} "
            "Label more recordings, and train again."
        )
    if models.ALL_CLIPS_FOLD in model.folds:
        raise UserError(
            f"{workdir} has no fold models: its single model was trained on every clip, so there "
            "is no test set. Retrain without config.protocol.single_model."
        )
    return model


def _find_impulse_responses(directory: Path) -> list[Path]:
    paths = [clip.file_path for clip in find_audio([directory])]
    for path in paths:
        header = probe_audio(path)
        is_too_long = header.duration_s > _MAX_RESPONSE_S
        if is_too_long or not read_waveform(path, header.rate_hz)[:, 0].any():
            raise UserError(
                f"'{path}' is not an impulse response: it is silent or over {_MAX_RESPONSE_S} s "
                "long. Remove it from --responses."
            )
    return paths


def _locate_audio_files(
    clips: Sequence[ScoredClip], model: models.SavedModel, data: str | None
) -> dict[str, Clip]:
    """Returns the audio files of `clips`, by file digest."""
    section = runs.get_data_section(model.config)
    options = DataOptions(**{key: section[key] for key in DataOptions._fields if key in section})
    source = data or section["source"]
    try:
        if data and to_local_path(data).is_dir():
            candidates = find_audio([to_local_path(data)])
        else:
            candidates = list(layouts.read_source(source, options).clips)
    except UserError as error:
        raise UserError(f"{error}\nPass the run's audio directory or table as DATA.") from error
    files = {_get_file_digest(clip): clip for clip in check_files(candidates)[0] if clip.digest}
    if missing_names := [clip.name for clip in clips if _get_file_digest(clip) not in files]:
        raise UserError(
            f"{len(missing_names):,} of the test clips are not in '{source}', or have changed: "
            f"{format_names(missing_names)}. Pass the directory that contains them as DATA."
        )
    return files


def _get_file_digest(clip: Clip | ScoredClip) -> str:
    return clip.digest[:FILE_DIGEST_LENGTH]


def _score_perturbed_fold(
    model: ensemble.Ensemble, fold: FoldOutcome, files: dict[str, Clip], perturbation: Perturbation
) -> Scores:
    @to_batchable
    async def extract_input(clip: ScoredClip) -> ensemble.EnsembleInput:
        file, start_s = files[_get_file_digest(clip)], clip.start_s or 0
        end_s = min(clip.end_s or np.inf, start_s + _MAX_CLIP_S)
        waveform = read_waveform(file.path, file.rate_hz, start_s=start_s, end_s=end_s)
        # The salt keeps these microphones distinct from those of the augmented training copies.
        rng = np.random.default_rng([int(clip.digest, 16), *b"robustness"])
        samples = perturbation.apply(waveform, file.rate_hz, rng)
        return await run_batched(model.extract_input, make_reader(Clip(clip.name, samples)))

    clips, label = fold.test.clips, f"{perturbation.name}, fold {fold.number}"
    inputs = track_progress(map_batched(extract_input, clips), label, total=len(clips))
    scores = model.score_clips(inputs, [fold.number])
    return scores._replace(clips=clips, members=fold.test.members[:0])


def _apply_gain(gain_db: float, waveform: np.ndarray, rate_hz: int, _: object) -> Samples:
    return Samples(waveform * np.float32(10 ** (gain_db / 20)), rate_hz)


def _apply_generated_response(
    waveform: np.ndarray, rate_hz: int, rng: np.random.Generator
) -> Samples:
    response = microphones.impulse_response(microphones.generate(rng), rate_hz=rate_hz)
    return _convolve_response(response, waveform, rate_hz)


def _convolve_response(response: np.ndarray, waveform: np.ndarray, rate_hz: int) -> Samples:
    """Convolves, and drops the start-up transient, which no real recording has."""
    transient_length = min(round(_TRANSIENT_S * rate_hz), len(waveform) // 10)
    return Samples(microphones.record(waveform, response)[transient_length:], rate_hz)


def _add_pink_noise(
    snr_db: float, waveform: np.ndarray, rate_hz: int, rng: np.random.Generator
) -> Samples:
    """Adds noise with equal power in every octave from 20 Hz up."""
    fft_size = scipy.fft.next_fast_len(len(waveform) + 1, real=True)
    frequencies_hz = scipy.fft.rfftfreq(fft_size, 1 / rate_hz)
    spectrum = scipy.fft.rfft(rng.standard_normal((waveform.shape[1], fft_size), np.float32))
    spectrum = spectrum * (frequencies_hz >= 20) / np.sqrt(frequencies_hz + 1e-9)
    noise = scipy.fft.irfft(spectrum, fft_size).T[: len(waveform)]
    scale = 10 ** (-snr_db / 20) * waveform.std() / np.sqrt(np.square(noise).mean())
    return Samples((waveform + scale * noise).astype(np.float32), rate_hz)


def _limit_bandwidth(waveform: np.ndarray, rate_hz: int, _: object) -> Samples:
    return Samples(read_waveform(Samples(waveform, rate_hz), 8000), 8000)


def _transcode_mp3(waveform: np.ndarray, rate_hz: int, _: object) -> Samples:
    samples = read_waveform(Samples(waveform, rate_hz), 44_100)
    samples = samples if samples.shape[1] <= 2 else samples.mean(axis=1)
    level = (320 - _MP3_KBPS) / (320 - 32)  # libsndfile maps 0 to 1 onto 320 to 32 kbit/s.
    buffer = io.BytesIO()
    soundfile.write(
        buffer, samples, 44_100, format="MP3", compression_level=level, bitrate_mode="CONSTANT"
    )
    return Samples(read_waveform(buffer, 44_100), 44_100)


def _crop_centre(duration_s: float, waveform: np.ndarray, rate_hz: int, _: object) -> Samples:
    length = round(duration_s * rate_hz)
    start = max(len(waveform) - length, 0) // 2
    return Samples(waveform[start : start + length], rate_hz)
