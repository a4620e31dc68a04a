"""Compares AST's sum-pooled layer outputs with `transformers`, on random weights.

`transformers` writes the checkpoint, which has the published shape. Both pad each clip to 10.24 s.
"""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from asc_jax.backbones import load_backbone
from asc_jax.configs import backbone as backbone_config
from asc_jax.models.ast import CLASS_TOKEN_COUNT, RATE_HZ, Ast, count_frames
from asc_jax.threads import WORKER_COUNT, map_with_prefetch
from benchmarks.backbone_baselines import pool_waveforms
from benchmarks.harness import Row, get_torch_device, is_gpu, require_agreement, time_functions

SAMPLE_COUNT = 10 * RATE_HZ

Workload = Callable[[], np.ndarray]


def measure_rows() -> Iterator[Row]:
    if not ((device := get_torch_device()) and importlib.util.find_spec("transformers")):
        print("The AST row requires PyTorch and transformers, which write its checkpoint.")
        return
    clip_count = 32 if is_gpu() else 2
    waveforms = np.random.default_rng(0).normal(0, 0.1, (clip_count, SAMPLE_COUNT)).astype("f")
    config = backbone_config.get_config("ast")
    with tempfile.TemporaryDirectory() as config.weights:
        workloads = make_transformers_workloads(waveforms, device, config.weights)
        backbone = load_backbone(config)

    def run_asc_jax() -> np.ndarray:
        clips = pool_waveforms(backbone, waveforms)
        return np.array([[outputs[name] for name in Ast().layer_names] for outputs in clips])

    timings = time_functions({"asc-jax": run_asc_jax, **workloads}, repeat_count=2)
    timing = timings.pop("asc-jax")
    baseline_timing = min(timings.values(), key=lambda timing: timing.median_s)
    errors = np.abs(timing.output - baseline_timing.output).max(-1) / np.abs(timing.output).max(-1)
    agreement = require_agreement("largest relative difference", errors.max(), 1e-4)
    title = f"AST, 13 pooled layers, {clip_count} clips of 10 s"
    target, flops = 1.5 if is_gpu() else None, clip_count * count_flops(Ast())
    yield Row(title, "transformers", timing, baseline_timing, target, agreement, flops)


def count_flops(module: Ast) -> float:
    token_count = CLASS_TOKEN_COUNT + module.row_count * module.count_columns(module.frame_count)
    block_cost = 4 * module.width + 2 * module.hidden_width + 2 * token_count
    layer_costs = module.patch_size**2 + module.layer_count * block_cost
    return 2.0 * token_count * module.width * layer_costs


def make_transformers_workloads(
    waveforms: np.ndarray, device: str, checkpoint_directory: str
) -> dict[str, Workload]:
    """Writes a random checkpoint, and returns workloads that yield `[clips, layers, width]`."""
    import torch
    from transformers import ASTConfig, ASTFeatureExtractor, ASTModel

    torch.manual_seed(0)
    extractor, encoder, module = ASTFeatureExtractor(), ASTModel(ASTConfig()).eval(), Ast()
    torch.nn.init.normal_(encoder.embeddings.position_embeddings, std=0.02)  # 0 by default
    extractor.save_pretrained(checkpoint_directory)
    encoder.save_pretrained(checkpoint_directory)
    encoder.to(device)
    column_count = module.count_columns(count_frames(SAMPLE_COUNT))

    @torch.inference_mode()
    def pool_batch(batch: np.ndarray, thread_count: int) -> np.ndarray:
        torch.set_num_threads(thread_count)
        inputs = extractor(list(batch), sampling_rate=RATE_HZ, return_tensors="pt").input_values
        states = encoder(inputs.to(device), output_hidden_states=True).hidden_states
        patches = torch.stack(states, 1)[:, :, CLASS_TOKEN_COUNT:]
        columns = patches.unflatten(2, (module.row_count, -1)).mean(2)
        return columns[:, :, :column_count].sum(2).cpu().numpy()

    def run_per_core() -> np.ndarray:
        clips = map_with_prefetch(lambda waveform: pool_batch(waveform[None], 1), waveforms)
        return np.concatenate(list(clips))

    workloads: dict[str, Workload] = {"one batch": lambda: pool_batch(waveforms, WORKER_COUNT)}
    return workloads | ({} if is_gpu() else {"per core": run_per_core})
