"""Compares a training step of `mobile` with a PyTorch implementation, in float32 with AdamW.

asc-jax also crops and augments the batch in each step. PyTorch receives a prepared batch.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from asc_jax import settings, threads
from asc_jax.complexity import count_macs
from asc_jax.systems import build_system
from asc_jax.systems.network import build_objective
from asc_jax.systems.network_training import ClipPool, StepData
from asc_jax.training import step
from benchmarks.harness import (
    Row,
    get_torch_device,
    require_agreement,
    time_function,
    time_functions,
)

CLASS_COUNT, CLIP_COUNT, CLIP_FRAME_COUNT, CROP_FRAME_COUNT, STEP_COUNT = 15, 400, 200, 40, 40
TORCH_VARIANTS = {
    "two narrow convolutions": {"is_square": False, "channels_last": False},
    "two narrow convolutions, channels last": {"is_square": False, "channels_last": True},
    "square convolutions, channels last": {"is_square": True, "channels_last": True},
}


def measure_rows() -> Iterator[Row]:
    threads.raise_mmap_threshold()
    config = settings.apply_overrides(settings.load_config("mobile"), {"train.optimiser": "adamw"})
    system, rng = build_system(config), np.random.default_rng(0)
    network = system.get_module(CLASS_COUNT)
    batch_size, band_count = config.train.batch_size, config.features.bands
    batch = rng.standard_normal((batch_size, CROP_FRAME_COUNT, band_count), np.float32)
    variables = jax.device_get(jax.jit(network.init)(jax.random.key(0), batch))
    output = variables["params"]["output"]
    output["kernel"] = rng.normal(0, 0.05, output["kernel"].shape).astype(np.float32)
    objective = build_objective(system, CLASS_COUNT, CROP_FRAME_COUNT)
    state = [step.init_train_state(objective, variables)]
    batches = _make_batches(rng, batch_size, band_count)

    def run_asc_jax() -> jax.Array:
        state[0], loss = step.run_steps(objective, state[0], batches)
        return loss

    title = f"`mobile`, {STEP_COUNT} steps of {batch_size}"
    mac_count = count_macs(network.apply, variables, batch)
    if get_torch_device() is None:
        yield Row(title, "PyTorch", time_function(run_asc_jax), None, 1, "")
        return
    from benchmarks.torch_mobile import TorchMobile, Trainer

    logits, baseline_mac_count = TorchMobile(
        variables, is_square=False, channels_last=False
    ).compute_logits_and_macs(batch)
    require_agreement("MACs", abs(baseline_mac_count - mac_count), 0)
    with jax.default_matmul_precision("highest"):
        difference = np.abs(logits - network.apply(variables, batch)).max() / np.abs(logits).max()
    agreement = require_agreement("relative difference in logits", difference, 1e-4)
    agreement += f"; both count {mac_count // batch_size:,} MACs a window"
    labels, flops = np.arange(batch_size) % CLASS_COUNT, 6 * mac_count * STEP_COUNT
    for is_compiled in (False, True):
        trainers = {
            name: Trainer(TorchMobile(variables, **variant), batch, labels, is_compiled)
            for name, variant in TORCH_VARIANTS.items()
            if variant["channels_last"] or not is_compiled
        }
        baselines = {
            name: functools.partial(trainer.run_steps, STEP_COUNT)
            for name, trainer in trainers.items()
        }
        timings = time_functions({"asc-jax": run_asc_jax, **baselines})
        fastest_name = min(baselines, key=lambda name: timings[name].median_s)
        baseline = (
            f"PyTorch {'compiled' if is_compiled else 'eager'}, fastest variant: {fastest_name}"
        )
        yield Row(title, baseline, timings["asc-jax"], timings[fastest_name], 1, agreement, flops)


def _make_batches(rng: np.random.Generator, batch_size: int, band_count: int) -> Any:
    pool = ClipPool(
        frames=rng.standard_normal((CLIP_COUNT * CLIP_FRAME_COUNT, band_count)).astype(np.float16),
        starts=CLIP_FRAME_COUNT * np.arange(CLIP_COUNT),
        lengths=np.full(CLIP_COUNT, CLIP_FRAME_COUNT),
        means=np.zeros(CLIP_COUNT),
        targets=np.eye(CLASS_COUNT)[np.arange(CLIP_COUNT) % CLASS_COUNT],
    )
    clip_indices = rng.integers(CLIP_COUNT, size=(STEP_COUNT, batch_size))
    responses = rng.normal(size=(64, band_count))
    data = StepData(pool, clip_indices, np.arange(STEP_COUNT), responses)
    return jax.device_put(step.Batches(data, 1e-3, STEP_COUNT))
