"""Compares whisper-base's sum-pooled layer outputs on 5 s clips with `transformers`.

By default, `transformers` pads every clip to 30 s, so the first row's speed-up comes from less
computation. In the second row, its position embeddings are truncated to take the same 5 s.
"""

import importlib.util
from collections.abc import Callable, Iterator

import numpy as np

from asc_jax.backbones import load_backbone
from asc_jax.configs import backbone as backbone_config
from asc_jax.models.whisper import RATE_HZ, STRIDE, WhisperEncoder
from asc_jax.storage.hub_checkpoints import download_whisper
from asc_jax.threads import WORKER_COUNT, map_with_prefetch
from benchmarks.backbone_baselines import pool_waveforms
from benchmarks.harness import Row, get_torch_device, require_agreement, time_functions

CLIP_COUNT = 8
SAMPLE_COUNT = 5 * RATE_HZ

Workload = Callable[[], np.ndarray]


def measure_rows() -> Iterator[Row]:
    backbone = load_backbone(backbone_config.get_config("whisper"))
    waveforms = (
        np.random.default_rng(0).normal(0, 0.1, (CLIP_COUNT, SAMPLE_COUNT)).astype(np.float32)
    )

    def run_asc_jax(clips: np.ndarray = waveforms) -> np.ndarray:
        return np.array([list(outputs.values()) for outputs in pool_waveforms(backbone, clips)])

    for baseline, target, sample_count in (
        ("transformers, padding to 30 s", 2.0, 30 * RATE_HZ),
        ("transformers, truncated to 5 s", None, SAMPLE_COUNT),
    ):
        timings = time_functions(
            {"asc-jax": run_asc_jax, **make_transformers_workloads(waveforms, sample_count)},
            repeat_count=3,
        )
        jax_timing = timings.pop("asc-jax")
        baseline_timing = min(timings.values(), key=lambda timing: timing.median_s, default=None)
        agreement = ""
        if baseline_timing:
            # Padding affects the encoder's output, so both are compared on padded input.
            actual = run_asc_jax(np.pad(waveforms[:2], ((0, 0), (0, sample_count - SAMPLE_COUNT))))
            error = np.abs(actual - baseline_timing.output[:2]).max(-1) / np.abs(actual).max(-1)
            agreement = require_agreement("largest relative difference", error.max(), 1e-3)
        title = f"Whisper base, 7 pooled layers, {CLIP_COUNT} clips of 5 s"
        flops = CLIP_COUNT * count_flops(SAMPLE_COUNT // STRIDE)
        yield Row(title, baseline, jax_timing, baseline_timing, target, agreement, flops)


def count_flops(step_count: int) -> float:
    encoder = WhisperEncoder(width=512, hidden=2048, layers=6)
    convolution_cost = 3 * (2 * encoder.bands + encoder.width)
    block_cost = 4 * encoder.width + 2 * encoder.hidden + 2 * step_count
    return 2.0 * step_count * encoder.width * (convolution_cost + encoder.layers * block_cost)


def make_transformers_workloads(waveforms: np.ndarray, sample_count: int) -> dict[str, Workload]:
    """Returns workloads that yield `[clips, layers, width]`, on inputs of `sample_count`."""
    if not ((device := get_torch_device()) and importlib.util.find_spec("transformers")):
        return {}
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    extractor = WhisperFeatureExtractor()
    encoder = WhisperModel.from_pretrained(download_whisper("whisper-base")).encoder
    encoder.config.max_source_positions = step_count = sample_count // STRIDE
    positions = encoder.embed_positions.weight[:step_count]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    encoder.to(device).eval()

    @torch.inference_mode()
    def pool_batch(batch: np.ndarray, thread_count: int) -> np.ndarray:
        torch.set_num_threads(thread_count)
        inputs = extractor(
            list(batch),
            sampling_rate=RATE_HZ,
            max_length=sample_count,
            return_tensors="pt",
            device=device,
        )
        states = encoder(inputs.input_features.to(device), output_hidden_states=True).hidden_states
        return torch.stack([state.sum(1) for state in states], 1).cpu().numpy()

    def run_per_core() -> np.ndarray:
        clips = list(map_with_prefetch(lambda waveform: pool_batch(waveform[None], 1), waveforms))
        torch.set_num_threads(WORKER_COUNT)
        return np.concatenate(clips)

    workloads: dict[str, Workload] = {"one batch": lambda: pool_batch(waveforms, WORKER_COUNT)}
    if sample_count == SAMPLE_COUNT:
        workloads["per core"] = run_per_core
    return workloads
