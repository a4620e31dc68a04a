"""Compares training the MLP and the ResNet with PyTorch implementations, in float32.

On a GPU, the step rows train three channels, which PyTorch trains sequentially, and `torch.compile`
is also measured.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from asc_jax import devices, schema, settings
from asc_jax.data.loading import load_corpus
from asc_jax.experiment import protocol
from asc_jax.models.mlp import Mlp
from asc_jax.models.resnet import ResNet
from asc_jax.storage.store import Store
from asc_jax.systems.contract import Examples
from asc_jax.systems.dual_input import encoder, objective
from asc_jax.systems.dual_input.system import DualInput, resolve_scaled_hyperparameters
from asc_jax.systems.dual_input.training import LabelledInputs, train_networks
from asc_jax.systems.extraction import ClipFeatures
from asc_jax.systems.sizes import ScaledHyperparameters
from asc_jax.training import step
from benchmarks.corpora import get_benchmark_source
from benchmarks.harness import (
    Row,
    Timing,
    get_torch_device,
    is_gpu,
    require_agreement,
    time_functions,
)

BATCH_SIZE, INPUT_WIDTH, CLASS_COUNT, CLIP_COUNT, CLIP_FRAME_COUNT = 256, 650, 15, 100, 500
BASELINE_EPOCH_COUNT = 2


def measure_rows() -> Iterator[Row]:
    for network, step_count, target in (
        (Mlp(CLASS_COUNT, fast_gradients=True), 60, 1.7),
        (ResNet(CLASS_COUNT, fast_gradients=True), 8, 1.2),
    ):
        if is_gpu():
            yield measure_steps(network, 10 * step_count, 5, channel_count=3)
            yield measure_steps(network, 10 * step_count, 2, channel_count=3, is_compiled=True)
        else:
            yield measure_steps(network, step_count, target, channel_count=1)
    yield measure_gradients()
    yield measure_time_to_accuracy()


def measure_gradients() -> Row:
    """Measures the speed-up from the hand-written gradients."""
    custom_vjp_row, autodiff_row = (
        measure_steps(
            Mlp(CLASS_COUNT, fast_gradients=has_custom_vjp), 60, 1, include_baseline=False
        )
        for has_custom_vjp in (True, False)
    )
    return custom_vjp_row._replace(
        baseline="the same with automatic gradients",
        baseline_timing=autodiff_row.timing,
        target=None,
    )


def import_baseline() -> Any:
    if get_torch_device() is None:
        return None
    from benchmarks import torch_networks

    return torch_networks


def measure_steps(
    network: Mlp | ResNet,
    step_count: int,
    target: float,
    *,
    channel_count: int = 1,
    is_compiled: bool = False,
    include_baseline: bool = True,
) -> Row:
    rng, hyperparameters = np.random.default_rng(0), objective.Hyperparameters(network)
    frames = rng.standard_normal((channel_count, CLIP_COUNT, CLIP_FRAME_COUNT, 10), np.float32)
    packed_inputs = encoder.pack_inputs(
        frames, rng.standard_normal((channel_count, CLIP_COUNT, 200), np.float32)
    )
    labels = np.where(
        np.asarray(packed_inputs.lengths) > 0,
        np.arange(len(packed_inputs.lengths)) % CLASS_COUNT,
        -1,
    )
    keys = jax.random.split(jax.random.key(0), channel_count)
    step_objective = objective.build_objective(hyperparameters)
    state = [
        step.init_train_state(step_objective, objective.init_variables(network, keys, INPUT_WIDTH))
    ]
    sampling = objective.plan_epoch_sampling(
        keys, labels, np.zeros((channel_count, CLASS_COUNT), np.float32)
    )
    epoch = objective.EpochData(packed_inputs, labels, *sampling, 1.0, 0.0, 0.0)
    batches = step.Batches(epoch, np.full(channel_count, 0.01, np.float32), step_count)

    def run_asc_jax() -> jax.Array:
        state[0], cost = step.run_steps(step_objective, state[0], batches)
        return cost

    functions: dict[str, Callable[[], Any]] = {"asc-jax": run_asc_jax}
    agreement, baseline = "", include_baseline and import_baseline()
    if baseline:
        run_asc_jax()
        arrays = jax.tree.map(lambda leaf: np.array(leaf[0]), state[0].variables)
        rows, clip_indices = gather_all_inputs(packed_inputs)
        trainers = [baseline.Trainer(network, arrays["params"], 0.01, is_compiled) for _ in keys]
        variables = {"params": arrays["params"], "batch_stats": arrays["batch_stats"]}
        with jax.default_matmul_precision("highest"):
            logits = network.apply(variables, rows[:BATCH_SIZE])
        baseline_logits = baseline.Trainer(
            network, arrays["params"], 0, False, arrays["batch_stats"]
        ).compute_logits(rows[:BATCH_SIZE])
        difference = float(np.abs(logits - baseline_logits).max() / np.abs(baseline_logits).max())
        agreement = require_agreement("relative difference in logits", difference, 1e-3)
        tensors = baseline.to_device(rows, labels[clip_indices])
        functions["torch"] = lambda: [
            trainer.run_steps(*tensors, step_count) for trainer in trainers
        ]
    timings = time_functions(functions)
    weight_count = sum(leaf.size for leaf in jax.tree.leaves(state[0].variables["params"]))
    flops_per_frame = 6.0 * weight_count - 2 * channel_count * INPUT_WIDTH * network.width
    flops = BATCH_SIZE * step_count * flops_per_frame
    title = f"{type(network).__name__}, {step_count} steps of {BATCH_SIZE} frames"
    title += ", 3 channels" * (channel_count > 1)
    baseline_name = "PyTorch compiled" if is_compiled else "PyTorch eager"
    return Row(
        title, baseline_name, timings["asc-jax"], timings.get("torch"), target, agreement, flops
    )


def gather_all_inputs(packed_inputs: encoder.PackedInputs) -> tuple[np.ndarray, np.ndarray]:
    """Returns each input of the first channel and its clip index, for the baseline."""
    lengths, starts = np.asarray(packed_inputs.lengths), np.asarray(packed_inputs.starts)
    clip_indices = np.repeat(np.arange(len(lengths)), lengths)
    channel_inputs = packed_inputs._replace(
        frames=packed_inputs.frames[0], ivectors=packed_inputs.ivectors[0]
    )
    inputs = encoder.gather_inputs(
        channel_inputs,
        clip_indices,
        np.arange(len(clip_indices)) - starts[clip_indices],
        context=22,
    )
    return np.concatenate(inputs, axis=1), clip_indices


def measure_time_to_accuracy() -> Row:
    """Measures the time to the highest validation accuracy that both implementations reach."""
    with tempfile.TemporaryDirectory() as directory:
        config, scaled_hyperparameters, class_count, training_set, validation_set = (
            prepare_system_4(Store(Path(directory)))
        )
        hyperparameters = objective.Hyperparameters.from_config(config, class_count)
        train_config, key = replace(config.train, epochs=12), jax.random.key(0)
        durations_s = []
        for name, epoch_count in (("warm", 1), ("timed", train_config.epochs)):
            start, store = time.perf_counter(), Store(Path(directory, name))
            _, history = train_networks(
                replace(config, train=replace(train_config, epochs=epoch_count)),
                scaled_hyperparameters,
                ["mean"],
                training_set,
                validation_set=validation_set,
                class_count=class_count,
                key=key,
                checkpoints=store,
            )
            durations_s.append(time.perf_counter() - start)
    accuracies = np.array([row["tuning_accuracy"] for row in history])
    baseline_timing = None
    agreement = ""
    target = accuracies.max()
    if baseline := import_baseline():
        rows, clip_indices = gather_all_inputs(training_set.packed_inputs)
        params = devices.fetch_arrays(hyperparameters.network.init(key, rows[:1])["params"])
        trainer = baseline.Trainer(
            hyperparameters.network, params, scaled_hyperparameters.rate, False
        )
        tensors = baseline.to_device(rows, training_set.labels[clip_indices])
        validation_inputs = gather_all_inputs(validation_set.packed_inputs)
        step_count, start, curve = len(rows) // BATCH_SIZE, time.perf_counter(), []
        for _ in range(BASELINE_EPOCH_COUNT):
            stds = scaled_hyperparameters.frame_noise, scaled_hyperparameters.ivector_noise
            trainer.run_steps(*tensors, step_count, balancing=config.balancing, noise_stds=stds)
            sums = np.zeros((len(validation_set.labels), hyperparameters.network.classes))
            logits = trainer.compute_logits(validation_inputs[0])
            np.add.at(sums, validation_inputs[1], jax.nn.softmax(logits))
            curve.append(
                (np.mean(sums.argmax(axis=1) == validation_set.labels), time.perf_counter() - start)
            )
        target = min(target, max(accuracy for accuracy, _ in curve)) - 1e-6
        epoch_index = next(index for index, (accuracy, _) in enumerate(curve) if accuracy >= target)
        baseline_timing = Timing(curve[epoch_index][1], 0, curve[epoch_index][1], None)
    epoch_count = 1 + int(np.argmax(accuracies >= target))
    if baseline:
        jax_step_count = epoch_count * max(
            train_config.min_steps, math.ceil(train_config.frame_share * step_count)
        )
        step_ratio = (epoch_index + 1) * step_count / jax_step_count
        agreement = (
            f"both reach {target:.1%}; sampling frames takes {step_ratio:.1f} times fewer steps"
        )
    duration_s = durations_s[1] * epoch_count / train_config.epochs
    timing = Timing(
        duration_s, 0, duration_s + durations_s[0] - durations_s[1] / train_config.epochs, None
    )
    return Row(
        "System 4 to the same validation accuracy",
        "PyTorch, every frame",
        timing,
        baseline_timing,
        5,
        agreement,
    )


def prepare_system_4(
    cache: Store,
) -> tuple[schema.DualInputConfig, ScaledHyperparameters, int, LabelledInputs, LabelledInputs]:
    """Returns the default settings, and the first fold's inputs in the mean channel."""
    config = settings.load_config("sys4")
    corpus = load_corpus(get_benchmark_source(), protocol.get_data_options(config))
    split, system = protocol.plan_splits(corpus, config)[0], DualInput(config)
    training_set, validation_set = (
        Examples(
            list(ClipFeatures(system, clips, cache)),
            np.array([corpus.classes.index(str(clip.label)) for clip in clips]),
            np.arange(len(clips)),
            tuple(clip.digest for clip in clips),
        )
        for clips in (split.training, split.validation)
    )
    frame_count = sum(clip["log_mel"].shape[1] for clip in training_set.features)
    sections, key = schema.read_section(schema.DualInputConfig, config), jax.random.key(0)
    scaled_hyperparameters = resolve_scaled_hyperparameters(
        sections, frame_count, len(training_set.labels)
    )
    options = encoder.EncoderOptions.from_config(sections, scaled_hyperparameters, frame_count)
    encoders, training_encodings = encoder.fit_encoders(
        ["mean"], training_set, front_end=system.front_end, options=options, key=key, cache=cache
    )
    validation_encodings = encoder.encode_clips(encoders, validation_set.features)
    input_sets = (
        LabelledInputs(
            system.build_packed_inputs(encoders, training_encodings), training_set.labels
        ),
        LabelledInputs(
            system.build_packed_inputs(encoders, validation_encodings), validation_set.labels
        ),
    )
    return sections, scaled_hyperparameters, len(corpus.classes), *input_sets
