"""A small AST checkpoint from a seed, and its outputs in `transformers`.

To regenerate `ast_reference.npz`, run this file with PyTorch and `transformers` installed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

REFERENCE_PATH = Path(__file__).with_name("ast_reference.npz")
WIDTH, HIDDEN_WIDTH, LAYER_COUNT, CLASS_COUNT, FRAME_COUNT = 16, 24, 2, 11, 64
ROW_COUNT, COLUMN_COUNT = 10, 5
PREFIX = "audio_spectrogram_transformer."
CLASS_NAMES = [f"sound {index}" for index in range(CLASS_COUNT)]
MODEL_CONFIG = {
    "model_type": "audio-spectrogram-transformer",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN_WIDTH,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": 2,
    "max_length": FRAME_COUNT,
    "frequency_stride": 12,  # The time stride keeps its default of 10.
    "id2label": dict(enumerate(CLASS_NAMES)),
}
PREPROCESSOR_CONFIG = {"max_length": FRAME_COUNT, "mean": -5.5, "std": 3.5, "sampling_rate": 16_000}
SAMPLE_COUNTS = {"short": 7000, "long": 12_000}  # The input has 10,480 samples.
CROPPED_FRAME_COUNT = 36  # three columns


def generate_tensors():
    """Returns random tensors with the names and layouts of the published checkpoint."""
    modules = {"embeddings.patch_embeddings.projection": (WIDTH, 1, 16, 16), "layernorm": (WIDTH,)}
    for layer in (f"encoder.layer.{index}" for index in range(LAYER_COUNT)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            modules[f"{layer}.attention.{name}"] = WIDTH, WIDTH
        modules |= {f"{layer}.layernorm_{name}": (WIDTH,) for name in ("before", "after")}
        modules[f"{layer}.intermediate.dense"] = HIDDEN_WIDTH, WIDTH
        modules[f"{layer}.output.dense"] = WIDTH, HIDDEN_WIDTH
    modules = {PREFIX + name: shape for name, shape in modules.items()}
    modules |= {"classifier.layernorm": (WIDTH,), "classifier.dense": (CLASS_COUNT, WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    token_counts = {"cls_token": 1, "distillation_token": 1}
    token_counts["position_embeddings"] = 2 + ROW_COUNT * COLUMN_COUNT
    shapes |= {f"{PREFIX}embeddings.{name}": (1, n, WIDTH) for name, n in token_counts.items()}
    rng = np.random.RandomState(0)  # Unlike a `Generator`'s, its stream is fixed across versions.
    return {
        name: rng.normal(0, 0.1 if len(shape) == 4 else 0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_checkpoint(directory, tensors=None, **config_overrides):
    directory.mkdir(exist_ok=True)
    save_file(tensors or generate_tensors(), directory / "model.safetensors")
    model_config = json.dumps(MODEL_CONFIG | config_overrides)
    # The published file sorts the keys of id2label as strings.
    (directory / "config.json").write_text(json.dumps(json.loads(model_config), sort_keys=True))
    (directory / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR_CONFIG))
    return directory


def generate_waveform(sample_count):
    """Returns a chirp in noise, with a DC offset and a gap of digital silence."""
    time_s = np.arange(sample_count) / 16_000
    noise = np.random.RandomState(sample_count).normal(0.02, 0.03, sample_count)
    waveform = 0.2 * np.sin(2 * np.pi * 3000 * time_s**2) + noise
    waveform[2000:2800] = 0
    return waveform.astype(np.float32)


def run_transformers(directory, waveform, frame_count=None):
    """Returns the spectrogram and all outputs, optionally with cropped position embeddings."""
    import torch
    import transformers

    extractor = transformers.ASTFeatureExtractor.from_pretrained(directory)
    model = transformers.ASTForAudioClassification.from_pretrained(directory).eval()
    encoder = model.audio_spectrogram_transformer
    with torch.no_grad():
        if frame_count:
            extractor.max_length, positions = frame_count, encoder.embeddings.position_embeddings
            grid = positions[0, 2:].reshape(ROW_COUNT, COLUMN_COUNT, WIDTH)
            positions.data = torch.cat([positions[0, :2], grid[:, 1:4].flatten(0, 1)])[None]
        inputs = extractor(waveform, sampling_rate=16_000, return_tensors="pt").input_values
        states = encoder(inputs, output_hidden_states=True)
        outputs = {f"layer{index}": state for index, state in enumerate(states.hidden_states)}
        outputs |= {"embedding": outputs.pop("layer0"), "pooled": states.pooler_output}
        outputs |= {"logits": model.classifier(states.pooler_output), "log_mel": inputs}
    return {name: values[0].numpy() for name, values in outputs.items()}


def write_reference():
    cases = {name: (sample_count, None) for name, sample_count in SAMPLE_COUNTS.items()}
    cases["cropped"] = SAMPLE_COUNTS["short"], CROPPED_FRAME_COUNT
    arrays = {}
    with tempfile.TemporaryDirectory() as directory:
        write_checkpoint(Path(directory))
        for case, (sample_count, frame_count) in cases.items():
            outputs = run_transformers(directory, generate_waveform(sample_count), frame_count)
            arrays |= {f"{case}/{name}": values for name, values in outputs.items()}
    np.savez_compressed(REFERENCE_PATH, **arrays)


if __name__ == "__main__":
    write_reference()
