"""Compares each stage from audio to trained i-vectors with the Kaldi programs on the PATH.

Kaldi runs without dither, with one BLAS thread, and on all cores through its threads or parallel
jobs. Its extractor has full covariances, so the i-vectors are compared by the accuracy of a linear
classifier and not numerically. Its slow stages are timed once.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import soundfile
from sklearn.linear_model import LogisticRegression

from asc_jax.backbones.batching import map_batched, run_batched, to_batchable
from asc_jax.data.audio.reading import read_blocks, read_waveform
from asc_jax.data.corpus import Corpus, DataOptions
from asc_jax.data.loading import load_corpus
from asc_jax.features import gmm, ivector, spectral
from asc_jax.schema import FrontEnd
from asc_jax.systems import frames, log_mel
from asc_jax.systems.dual_input import encoder
from asc_jax.systems.frames import fit_gmm
from asc_jax.threads import WORKER_COUNT
from benchmarks.corpora import get_benchmark_source
from benchmarks.harness import (
    Row,
    Timing,
    require_agreement,
    time_function,
    time_functions,
    time_once,
)

RATE_HZ = 44100
FRONT_END = FrontEnd(RATE_HZ, 25.0, 10.0, 40, 0.0)
ENCODER_OPTIONS = encoder.EncoderOptions(20, 10, 1e-3, 1024, 20, 1e-3, 1.0, 200, 10)
KALDI_FLAGS = f"--dither=0 --sample-frequency={RATE_HZ} --num-mel-bins=40 --use-energy=false"
SEED = 0


def measure_rows() -> Iterator[Row]:
    corpus = load_corpus(get_benchmark_source(), DataOptions())
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        mono_paths, stereo_paths = write_waveforms(corpus, directory)
        yield measure_front_end(
            directory, stereo_paths, [("stereo", 0), ("stereo", 1), ("mean", 0)], 4.0
        )
        front_end_row = measure_front_end(directory, mono_paths, [("mono", 0)], 3.0)
        yield front_end_row
        yield from measure_ivectors(directory, corpus, mono_paths, front_end_row)
        yield measure_folds(directory, corpus, mono_paths, front_end_row)


def has_kaldi() -> bool:
    return shutil.which("ivector-extract") is not None


def run_kaldi(directory: Path, command: str) -> None:
    """Runs a shell command. If it contains JOB, runs one job per core with that index."""
    jobs = [
        subprocess.Popen(
            command.replace("JOB", str(job)),
            shell=True,
            cwd=directory,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            stderr=subprocess.DEVNULL,
        )
        for job in range(WORKER_COUNT if "JOB" in command else 1)
    ]
    if any(job.wait() for job in jobs):
        raise RuntimeError(f"Kaldi failed in: {command}")


def write_waveforms(corpus: Corpus, directory: Path) -> tuple[list[Path], list[Path]]:
    """Writes 16-bit mono files, stereo pairs of clips, and the pairs' means, which Kaldi reads."""
    waveforms = [
        read_waveform(clip.path, RATE_HZ).mean(axis=1).clip(-1, 0.999) for clip in corpus.clips
    ]
    pairs = [
        np.stack([a, np.resize(b, len(a))], 1)
        for a, b in zip(waveforms, waveforms[::-1], strict=True)
    ]
    signal_sets = {
        "mono": waveforms,
        "stereo": pairs,
        "mean": [pair.mean(axis=1) for pair in pairs],
    }
    paths = {
        name: [directory / f"{name}{i:04}.wav" for i in range(len(waveforms))]
        for name in signal_sets
    }
    for name, signals in signal_sets.items():
        for path, waveform in zip(paths[name], signals, strict=True):
            soundfile.write(path, waveform, RATE_HZ, "PCM_16")
        for job, indices in enumerate(np.array_split(np.arange(len(signals)), WORKER_COUNT)):
            lines = (f"{i:04} {name}{i:04}.wav\n" for i in indices)
            (directory / f"{name}{job}.scp").write_text("".join(lines))
    return paths["mono"], paths["stereo"]


def extract_log_mel(paths: list[Path]) -> list[np.ndarray]:
    @to_batchable
    async def extract_clip(path: Path) -> dict:
        return await run_batched(
            log_mel.extract_log_mel, FRONT_END, read_blocks(path, rate_hz=RATE_HZ)
        )

    return [features["log_mel"] for features in map_batched(extract_clip, paths)]


def measure_front_end(
    directory: Path, paths: list[Path], inputs: list[tuple[str, int]], target: float
) -> Row:
    compute_mfcc = jax.jit(spectral.mfcc)

    def run_asc_jax() -> tuple[np.ndarray, jax.Array]:
        energies = np.concatenate(extract_log_mel(paths), axis=1)
        return energies[-1], compute_mfcc(energies)

    def run_baseline() -> None:
        for name, channel in inputs:
            flags = f"{KALDI_FLAGS} --channel={channel} scp:{name}JOB.scp"
            run_kaldi(directory, f"compute-fbank-feats {flags} ark:melJOB.ark")
            run_kaldi(directory, f"compute-mfcc-feats --num-ceps=20 {flags} ark:mfccJOB.ark")

    timings = time_functions(
        {"asc-jax": run_asc_jax} | ({"kaldi": run_baseline} if has_kaldi() else {}), repeat_count=3
    )
    energies, agreement = timings["asc-jax"].output[0], ""
    if has_kaldi():
        difference = np.abs(energies - np.concatenate(read_archives(directory, "mel")))
        agreement = require_agreement("median difference", float(np.median(difference)), 1e-3)
    channel_names = "mono" if len(inputs) == 1 else "left, right and mean"
    title = f"log mel and MFCC, {len(energies):,} frames, {channel_names}"
    return Row(title, "Kaldi", timings["asc-jax"], timings.get("kaldi"), target, agreement)


def read_archives(directory: Path, name: str) -> list[np.ndarray]:
    import kaldiio

    paths = sorted(directory.glob(f"{name}*.ark"), key=lambda path: (len(path.name), path.name))
    return [values for path in paths for _, values in kaldiio.load_ark(str(path))]


def time_kaldi_stages(
    directory: Path, options: encoder.EncoderOptions, training_indices: np.ndarray
) -> dict[str, Timing]:
    """Trains on the clips at `training_indices`, and extracts the i-vectors of all clips."""
    (directory / "training").write_text("".join(f"{index:04}\n" for index in training_indices))

    def make_stage(*commands: str) -> Callable[[], None]:
        def run_commands() -> None:
            for command in commands:
                run_kaldi(directory, command)

        return run_commands

    thread_flag, component_count = f"--num-threads={WORKER_COUNT}", options.component_count
    mfcc_archives = " ".join(f"mfcc{job}.ark" for job in range(WORKER_COUNT))
    posterior_files = " ".join(f"post{job}" for job in range(WORKER_COUNT))
    prepare_features = make_stage(
        f"cat {mfcc_archives} | add-deltas ark:- ark:feats",
        "subset-feats --include=training ark:feats ark:train",
    )
    train_ubm = make_stage(
        f"gmm-global-init-from-feats {thread_flag} "
        f"--num-gauss={component_count} --num-gauss-init={component_count} "
        f"--num-iters={options.ubm_iteration_count} --num-frames=1000000 ark:train ubm"
    )
    align_frames = make_stage(
        "add-deltas ark:mfccJOB.ark ark:- | "
        "gmm-global-get-post --n=20 --min-post=0.025 ubm ark:- ark:postJOB",
        f"cat {posterior_files} > post",
        "gmm-global-to-fgmm ubm full",
        f"ivector-extractor-init --ivector-dim={options.rank} --use-weights=false full extractor",
    )
    run_em_iteration = make_stage(
        f"ivector-extractor-acc-stats {thread_flag} extractor ark:train ark,s,cs:post sums",
        f"ivector-extractor-est {thread_flag} extractor sums extractor",
    )
    extract_ivectors = make_stage(
        f"ivector-extract {thread_flag} extractor ark:feats ark,s,cs:post ark:ivectors.ark"
    )
    return {
        "prepare": time_once(prepare_features),
        "ubm": time_once(train_ubm),
        "align": time_once(align_frames),
        "em_iteration": time_function(
            run_em_iteration, repeat_count=options.ivector_iteration_count - 1
        ),
        "extract": time_once(extract_ivectors),
    }


def run_pipeline(
    paths: list[Path],
    labels: np.ndarray,
    options: encoder.EncoderOptions,
    training_indices: np.ndarray,
) -> tuple[dict, np.ndarray]:
    """Returns the models trained on `training_indices`, and the i-vectors of all clips."""
    clips, key = [energies[-1] for energies in extract_log_mel(paths)], jax.random.key(SEED)
    training_clips = [clips[index] for index in training_indices]
    models = encoder.fit_frame_models(options, training_clips, labels[training_indices], key)
    models |= encoder.fit_matrix(options, models, training_clips, len(training_clips), key)
    return models, encoder.encode_channel(models, clips)[1]


def sum_kaldi_times(
    front_end_row: Row, stages: dict[str, Timing], options: encoder.EncoderOptions
) -> Timing | None:
    """Returns Kaldi's total time from audio to i-vectors."""
    if front_end_row.baseline_timing is None:
        return None
    total_s = front_end_row.baseline_timing.median_s + sum(
        timing.median_s for timing in stages.values()
    )
    total_s += (options.ivector_iteration_count - 1) * stages["em_iteration"].median_s
    return Timing(total_s, 0, total_s, None)


def measure_ivectors(
    directory: Path, corpus: Corpus, paths: list[Path], front_end_row: Row
) -> Iterator[Row]:
    labels = np.array([corpus.classes.index(str(clip.label)) for clip in corpus.clips])
    all_indices = np.arange(len(paths))
    timing = time_function(
        lambda: run_pipeline(paths, labels, ENCODER_OPTIONS, all_indices), repeat_count=1
    )
    baseline_timings = (
        time_kaldi_stages(directory, ENCODER_OPTIONS, all_indices) if has_kaldi() else {}
    )
    models = timing.output[0]
    clips = [energies[-1] for energies in extract_log_mel(paths)]
    yield measure_ubm(directory, clips, labels, baseline_timings.get("ubm"))

    agreement = "as in the row of five folds"
    total_timing = sum_kaldi_times(front_end_row, baseline_timings, ENCODER_OPTIONS)
    block_size = encoder.choose_block_size(len(clips))
    blocks = [block for _, block in encoder.iterate_statistics(models, clips, block_size)]
    model = jax.jit(ivector.extractor)(models["matrix"])
    timings = time_functions(
        {
            "em_iteration": lambda: encoder.run_em_iteration(models["matrix"], blocks),
            "extract": lambda: [encoder.extract_block(model, block) for block in blocks],
        },
        repeat_count=3,
    )
    dimensions = f"{ENCODER_OPTIONS.component_count:,} x {ENCODER_OPTIONS.rank}, {len(clips)} clips"
    for stage, title, baseline in (
        ("em_iteration", f"total variability, one EM iteration, {dimensions}", "Kaldi"),
        ("extract", f"i-vectors from statistics, {dimensions}", "Kaldi, from posteriors"),
    ):
        yield Row(title, baseline, timings[stage], baseline_timings.get(stage), 15, agreement)
    yield Row(
        f"audio to trained i-vectors, {dimensions}", "Kaldi", timing, total_timing, 6, agreement
    )


def measure_ubm(
    directory: Path, clips: list[np.ndarray], labels: np.ndarray, baseline_timing: Timing | None
) -> Row:
    sample = frames.sample_frames(
        clips, labels, fraction=1, cepstrum_count=ENCODER_OPTIONS.cepstrum_count
    )
    mask = sample.labels >= 0
    component_count = ENCODER_OPTIONS.component_count
    iteration_count = ENCODER_OPTIONS.ubm_iteration_count

    def fit_ubm() -> gmm.Gmm:
        key = jax.random.key(SEED)
        return fit_gmm(
            key,
            sample.cepstral_features,
            mask,
            component_count=component_count,
            iteration_count=iteration_count,
            variance_floor=1e-3,
        )

    timing, agreement = time_function(fit_ubm, repeat_count=1), ""
    if baseline_timing:
        run_kaldi(directory, "gmm-global-get-frame-likes ubm ark:feats ark:likes.ark")
        baseline_score = np.median(np.concatenate(read_archives(directory, "likes")))
        log_densities = gmm.log_likelihood(timing.output, sample.cepstral_features[mask][::10])
        score = np.median(log_densities) - np.log(sample.scaler["scale"]).sum()
        agreement = require_agreement(
            "relative difference in median log likelihood", abs(score / baseline_score - 1), 0.02
        )
    width = 1 + 2 * sample.cepstral_features.shape[1]
    dimensions = f"{component_count:,} x {width // 2}"
    title = f"UBM, {dimensions}, {iteration_count} iterations over {mask.sum():,} frames"
    flops = 4.0 * iteration_count * mask.sum() * component_count * width
    return Row(title, "Kaldi", timing, baseline_timing, 6, agreement, flops)


def measure_folds(directory: Path, corpus: Corpus, paths: list[Path], front_end_row: Row) -> Row:
    """Compares cross-validated accuracy, with a model size scaled to a small data set."""
    labels = np.array([corpus.classes.index(str(clip.label)) for clip in corpus.clips])
    options = ENCODER_OPTIONS._replace(component_count=64, rank=50)
    timing = time_function(
        lambda: [run_pipeline(paths, labels, options, fold.train)[1] for fold in corpus.folds],
        repeat_count=1,
    )
    baseline_timing, agreement = None, ""
    if has_kaldi():
        fold_timings, baseline_ivectors = [], []
        for fold in corpus.folds:
            stages = time_kaldi_stages(directory, options, fold.train)
            fold_timings.append(sum_kaldi_times(front_end_row, stages, options))
            baseline_ivectors.append(np.array(read_archives(directory, "ivectors")))
        total_s = sum(timing.median_s for timing in fold_timings if timing)
        baseline_timing = Timing(total_s, 0, total_s, None)
        score, baseline_score = (
            compute_linear_accuracy(ivectors, labels, corpus)
            for ivectors in (timing.output, baseline_ivectors)
        )
        agreement = f"a linear classifier scores {score:.1f}%, and {baseline_score:.1f}% on Kaldi's"
        require_agreement(f"{agreement}; deficit in points", baseline_score - score, 2)
    title = f"audio to trained i-vectors, 64 x 50, {len(corpus.folds)} folds"
    return Row(title, "Kaldi", timing, baseline_timing, 6, agreement)


def compute_linear_accuracy(
    fold_ivectors: list[np.ndarray], labels: np.ndarray, corpus: Corpus
) -> float:
    scores = []
    for ivectors, (train, test) in zip(fold_ivectors, corpus.folds, strict=True):
        unit_vectors = ivector.normalise(ivectors, ivectors[train].mean(axis=0))
        classifier = LogisticRegression(C=10, max_iter=1000).fit(unit_vectors[train], labels[train])
        scores.append(classifier.score(unit_vectors[test], labels[test]))
    return 100 * float(np.mean(scores))
