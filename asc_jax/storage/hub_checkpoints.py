"""Downloads Whisper and AST checkpoints from the Hugging Face Hub, and converts them for Flax."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asc_jax.errors import UserError, require_choice
from asc_jax.progress import logger
from asc_jax.storage import files
from asc_jax.storage.files import Tree, validate_array

WHISPER_MODELS = ("whisper-tiny", "whisper-base", "whisper-small")
AST_MODEL = "MIT/ast-finetuned-audioset-10-10-0.4593"

type _TensorLoaders = Mapping[str, Callable[[], np.ndarray]]

_CHECKPOINT_FILES = _CONFIG_FILE, _TENSOR_FILE = "config.json", "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
_PREPROCESSOR_FILE = "preprocessor_config.json"
# The attribute of `models.ast.Ast` for each key of `config.json`.
_AST_ATTRIBUTES = {
    "num_hidden_layers": "layer_count",
    "hidden_size": "width",
    "num_attention_heads": "head_count",
    "intermediate_size": "hidden_width",
    "num_mel_bins": "band_count",
    "max_length": "max_frame_count",
    "patch_size": "patch_size",
    "frequency_stride": "band_stride",
    "time_stride": "frame_stride",
    "layer_norm_eps": "norm_epsilon",
}
_PROJECTIONS = "query", "key", "value"
# PyTorch's names for a block's modules: the two normalisations, the query, key, value and output
# projections, and the two feed-forward layers.
_WHISPER_BLOCK = (
    "layers.{}",
    "self_attn_layer_norm final_layer_norm self_attn.q_proj self_attn.k_proj self_attn.v_proj "
    "self_attn.out_proj fc1 fc2",
)
_AST_BLOCK = (
    "encoder.layer.{}",
    "layernorm_before layernorm_after attention.attention.query attention.attention.key "
    "attention.attention.value attention.output.dense intermediate.dense output.dense",
)
_TRANSFORMERS_5_AST_BLOCK = (
    "layers.{}",
    "layernorm_before layernorm_after attention.q_proj attention.k_proj attention.v_proj "
    "attention.o_proj mlp.fc1 mlp.fc2",
)


def download_whisper(name: str) -> Path:
    """Returns a Whisper model's directory in the Hub's cache, downloading it if necessary."""
    name = name.removeprefix("openai/")
    require_choice("The Whisper model", name, WHISPER_MODELS)
    remedy = f"Run 'asc-jax download {name}' on a machine with network access"
    return _download_checkpoint(f"openai/{name}", _CHECKPOINT_FILES, remedy)


def download_ast(repository: str = AST_MODEL) -> Path:
    """Returns an AST model's directory in the Hub's cache, downloading it if necessary."""
    filenames = _CONFIG_FILE, _PREPROCESSOR_FILE, _TENSOR_FILE
    command = "asc-jax download ast" if repository == AST_MODEL else f"hf download {repository}"
    remedy = f"Check the name, or run '{command}' on a machine with network access"
    return _download_checkpoint(repository, filenames, remedy)


def read_whisper(source: str | Path) -> Tree:
    """Returns `models.whisper.WhisperEncoder`'s variables, by Hub name or from a directory."""
    directory = files.to_local_path(source)
    if not (source and directory.is_dir()):
        if str(source).removeprefix("openai/") not in WHISPER_MODELS:
            choices = ", ".join(f"openai/{name}" for name in WHISPER_MODELS)
            raise UserError(
                f"config.backbone.weights is '{source}'; choose from {choices}, "
                f"or specify a directory with {' and '.join(_CHECKPOINT_FILES)}."
            )
        directory = download_whisper(str(source))
    # A speech-to-text model's names start with "model.", and a classifier's do not.
    with _open_checkpoint(directory, "a Whisper model", r"(model\.)?encoder\.") as checkpoint:
        return _convert_whisper(*checkpoint)


def read_ast(source: str | Path | None = None) -> Tree:
    """Returns `models.ast.Ast`'s "params", and its "architecture" and "class_names" as JSON."""
    directory = files.to_local_path(source := source or AST_MODEL)
    if not directory.is_dir():
        if directory.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source)):
            raise UserError(
                f"config.backbone.weights is '{source}'; specify a directory with "
                f"{' and '.join(_CHECKPOINT_FILES)}, or a Hugging Face name such as {AST_MODEL}."
            )
        directory = download_ast(str(source))
    # Only a checkpoint with a classifier has the prefix.
    prefix_pattern = r"(audio_spectrogram_transformer\.)?"
    with _open_checkpoint(directory, "an AST model", prefix_pattern) as (model_config, tensors):
        architecture = _read_ast_architecture(model_config, directory / _PREPROCESSOR_FILE)
        has_classifier = "classifier.dense.bias" in tensors
        class_count = len(tensors["classifier.dense.bias"]()) if has_classifier else 0
        architecture["class_count"] = class_count
        labels = dict(model_config.get("id2label", {}))
        names = [labels.get(str(index), f"LABEL_{index}") for index in range(class_count)]
        return {
            "params": _convert_ast(architecture, tensors, model_config.get("qkv_bias", True)),
            "architecture": files.pack_json(architecture),
            "class_names": files.pack_json(names),
        }


def _download_checkpoint(repository: str, filenames: Sequence[str], remedy: str) -> Path:
    import huggingface_hub as hub

    try:
        # `hf_hub_download` checks for updates, so an offline machine would wait for a timeout.
        paths = [hub.try_to_load_from_cache(repository, filename) for filename in filenames]
        if not all(isinstance(path, str) for path in paths):
            logger.info("Downloading %s from the Hugging Face Hub.", repository)
            paths = [hub.hf_hub_download(repository, filename) for filename in filenames]
    # The client propagates the exceptions of whichever HTTP library its version uses.
    except Exception as error:
        raise UserError(
            f"Could not download {', '.join(filenames)} of {repository} from the Hugging Face Hub "
            f"({type(error).__name__}).\n{remedy}, and pass the directory that it prints as "
            "--config.backbone.weights."
        ) from error
    return Path(str(paths[0])).parent


@contextlib.contextmanager
def _open_checkpoint(
    directory: Path, description: str, prefix_pattern: str
) -> Iterator[tuple[dict[str, Any], _TensorLoaders]]:
    """Yields the config, and the tensors that match `prefix_pattern`, named without the prefix."""
    from safetensors import SafetensorError, safe_open

    try:
        model_config = files.read_json(directory / _CONFIG_FILE)
        paths = [directory / _TENSOR_FILE]
        if not paths[0].exists() and (directory / _SHARD_INDEX_FILE).exists():
            shards = dict(files.read_json(directory / _SHARD_INDEX_FILE)["weight_map"])
            filenames = {shards[name] for name in shards if re.match(prefix_pattern, name)}
            paths = [directory / Path(filename).name for filename in sorted(filenames)]
        with contextlib.ExitStack() as stack:
            tensors = {}
            for path in paths:
                file = stack.enter_context(safe_open(path, framework="numpy"))
                for name in file.keys():  # noqa: SIM118
                    if prefix := re.match(prefix_pattern, name):
                        tensors[name[prefix.end() :]] = functools.partial(file.get_tensor, name)
            yield model_config, tensors
    except (*files.READ_ERRORS, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(
            f"'{directory}' does not contain {description} ({type(error).__name__}: {error}).\n"
            f"config.backbone.weights requires complete copies of {' and '.join(_CHECKPOINT_FILES)}"
            f", or of the shards that {_SHARD_INDEX_FILE} lists. Download them again."
        ) from error


def _convert_linear(tensors: _TensorLoaders, name: str, *shape: int, has_bias: bool = True) -> Tree:
    """Converts a dense layer or a 1D convolution from PyTorch's `[out, in, ...]` layout."""
    kernel = np.ascontiguousarray(validate_array(tensors[f"{name}.weight"](), *shape).T)
    bias = tensors[f"{name}.bias"]() if has_bias else np.zeros(shape[0])
    return {"kernel": kernel, "bias": validate_array(bias, shape[0])}


def _convert_layer_norm(tensors: _TensorLoaders, name: str, width: int) -> Tree:
    scale, bias = tensors[f"{name}.weight"](), tensors[f"{name}.bias"]()
    return {"scale": validate_array(scale, width), "bias": validate_array(bias, width)}


def _convert_blocks(
    tensors: _TensorLoaders,
    block_names: tuple[str, str],
    sizes: Sequence[int],
    unbiased_projections: Collection[str],
) -> Tree:
    """Returns the parameters of each `models.transformer.TransformerBlock`."""
    (prefix, module_names), (layer_count, width, head_count, hidden_width) = block_names, sizes
    params = {}
    for index in range(layer_count):
        names = [f"{prefix.format(index)}.{name}" for name in module_names.split()]
        attention_norm, mlp_norm, *projection_names, output_name = names[:-2]
        expand_name, contract_name = names[-2:]
        output = _convert_linear(tensors, output_name, width, width)
        attention = {"out": output | {"kernel": output["kernel"].reshape(head_count, -1, width)}}
        for projection, name in zip(_PROJECTIONS, projection_names, strict=True):
            has_bias = projection not in unbiased_projections
            arrays = _convert_linear(tensors, name, width, width, has_bias=has_bias)
            attention[projection] = {
                key: array.reshape(*array.shape[:-1], head_count, -1)
                for key, array in arrays.items()
            }
        params[f"layer{index + 1}"] = {
            "attention_norm": _convert_layer_norm(tensors, attention_norm, width),
            "attention": attention,
            "mlp_norm": _convert_layer_norm(tensors, mlp_norm, width),
            "expand": _convert_linear(tensors, expand_name, hidden_width, width),
            "contract": _convert_linear(tensors, contract_name, width, hidden_width),
        }
    return params


def _convert_whisper(model_config: dict[str, int], tensors: _TensorLoaders) -> Tree:
    width = model_config["d_model"]
    params = {
        "conv1": _convert_linear(tensors, "conv1", width, model_config["num_mel_bins"], 3),
        "conv2": _convert_linear(tensors, "conv2", width, width, 3),
        "positions": validate_array(tensors["embed_positions.weight"](), 1500, width),
        "final_norm": _convert_layer_norm(tensors, "layer_norm", width),
    }
    size_keys = "encoder_layers", "d_model", "encoder_attention_heads", "encoder_ffn_dim"
    sizes = [model_config[key] for key in size_keys]
    # Softmax cancels a bias on the keys, so Whisper has none.
    return {"params": params | _convert_blocks(tensors, _WHISPER_BLOCK, sizes, ["key"])}


def _read_ast_architecture(model_config: dict[str, Any], preprocessor_path: Path) -> dict[str, Any]:
    """Returns the attributes of `Ast`. Its defaults apply to missing keys, as in `transformers`."""
    from asc_jax.models.ast import RATE_HZ, Ast

    preprocessor: dict[str, Any] = {}
    if preprocessor_path.exists():
        preprocessor = files.read_json(preprocessor_path)
    else:
        logger.warning("'%s' does not exist: using AudioSet's mean and std.", preprocessor_path)
    for key, value, supported_value in (
        ("model_type", model_config["model_type"], "audio-spectrogram-transformer"),
        ("hidden_act", model_config.get("hidden_act", "gelu"), "gelu"),
        ("sampling_rate", preprocessor.get("sampling_rate", RATE_HZ), RATE_HZ),
    ):
        if value != supported_value:
            raise ValueError(f"{key} is {value!r}, and only {supported_value!r} is supported")
    architecture = {
        name: model_config.get(key, getattr(Ast, name)) for key, name in _AST_ATTRIBUTES.items()
    }
    mean, std = preprocessor.get("mean", Ast.log_mel_mean), preprocessor.get("std", Ast.log_mel_std)
    if not preprocessor.get("do_normalize", True):
        mean, std = 0, 0.5
    architecture |= {"frame_count": architecture["max_frame_count"], "log_mel_std": float(std)}
    if not all(value > 0 for value in architecture.values()):
        raise ValueError(f"every size and the std must be positive in {architecture}")
    return architecture | {"log_mel_mean": float(mean)}


def _convert_ast(architecture: dict[str, Any], tensors: _TensorLoaders, has_qkv_bias: bool) -> Tree:
    from asc_jax.models.ast import CLASS_TOKEN_COUNT, Ast

    module = Ast(**architecture)
    width, patch_size = module.width, module.patch_size

    def read_embedding(name: str, *shape: int) -> np.ndarray:
        return validate_array(tensors[f"embeddings.{name}"](), *shape)

    grid_shape = module.row_count, module.count_columns(module.max_frame_count)
    token_count = CLASS_TOKEN_COUNT + math.prod(grid_shape)
    (positions,) = read_embedding("position_embeddings", 1, token_count, width)
    tokens = [read_embedding(name, 1, 1, width) for name in ("cls_token", "distillation_token")]
    kernel = read_embedding("patch_embeddings.projection.weight", width, 1, patch_size, patch_size)
    bias = read_embedding("patch_embeddings.projection.bias", width)
    params = {
        "embedding": {
            "projection": {"kernel": kernel.transpose(2, 3, 1, 0).copy(), "bias": bias},
            "positions": positions[CLASS_TOKEN_COUNT:].reshape(*grid_shape, width),
            "class_tokens": np.reshape(tokens, (CLASS_TOKEN_COUNT, width)),
            "class_positions": positions[:CLASS_TOKEN_COUNT],
        },
        "final_norm": _convert_layer_norm(tensors, "layernorm", width),
    }
    if module.class_count:
        params["logits_norm"] = _convert_layer_norm(tensors, "classifier.layernorm", width)
        params["logits"] = _convert_linear(tensors, "classifier.dense", module.class_count, width)
    has_new_names = "layers.0.mlp.fc1.weight" in tensors
    block_names = _TRANSFORMERS_5_AST_BLOCK if has_new_names else _AST_BLOCK
    sizes = module.layer_count, width, module.head_count, module.hidden_width
    unbiased_projections = () if has_qkv_bias else _PROJECTIONS
    return params | _convert_blocks(tensors, block_names, sizes, unbiased_projections)
