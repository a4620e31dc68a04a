"""Downloads and parses the weights files of SoundNet and YAMNet, without executing their code."""

import functools
import hashlib
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from asc_jax.errors import UserError
from asc_jax.progress import logger
from asc_jax.storage import downloads, files
from asc_jax.storage.files import Tree, validate_array
from asc_jax.storage.hub_checkpoints import read_whisper as read_whisper  # the released path


class DownloadSource(NamedTuple):
    url: str
    member: str = ""  # the file's name within the download, if that is a tar archive


class WeightsFile(NamedTuple):
    network_name: str
    filename: str
    sha256: str
    sources: tuple[DownloadSource, ...]  # tried in order

    @property
    def download_hint(self) -> str:
        options = (url + (f" (unpack {member})" if member else "") for url, member in self.sources)
        return f"Download {' or '.join(options)} and pass the file as --config.backbone.weights."


PUBLISHED_WEIGHTS = {
    "soundnet": WeightsFile(
        "SoundNet",
        "sound8.npy",
        "7bef691761d00a23b027751bb8e7bdadc603a03f3bbec5574e7cd54c98a850c5",
        (
            DownloadSource(
                "https://github.com/pseeth/soundnet_keras/raw/"
                "fb793cd5f5973ca6c6bccc90286c49d9312707c2/models/sound8.npy"
            ),
        ),
    ),
    "yamnet": WeightsFile(
        "YAMNet",
        "yamnet.tflite",
        "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de",
        (
            DownloadSource(
                "https://www.kaggle.com/api/v1/models/google/yamnet/tfLite/"
                "classification-tflite/1/download",
                member="1.tflite",
            ),
            DownloadSource(
                "https://storage.googleapis.com/download.tensorflow.org/models/tflite/task_library/"
                "audio_classification/android/lite-model_yamnet_classification_tflite_1.tflite"
            ),
        ),
    ),
}


def hash_tree(tree: Tree) -> str:
    """Returns a 32-digit hash of a tree's paths, shapes, dtypes and values."""
    hasher = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.ascontiguousarray(leaf)
        hasher.update(f"{jax.tree_util.keystr(path)} {array.shape} {array.dtype}".encode())
        hasher.update(array.data)
    return hasher.hexdigest()[:32]


def download_weights(name: str) -> Path:
    """Returns the cached file of `PUBLISHED_WEIGHTS[name]`, downloading it if necessary."""
    weights_file, directory = PUBLISHED_WEIGHTS[name], files.get_cache_directory() / "weights"
    network_name, filename, sha256, sources = weights_file
    if not (directory / filename).exists():
        logger.info("Downloading %s's weights to %s.", network_name, directory)
    error_messages = []
    for url, member in sources:
        postprocess = functools.partial(_extract_member, member) if member else Path.replace
        try:
            return downloads.download_file(
                url, f"sha256:{sha256}", directory, filename, postprocess
            )
        except UserError as error:
            error_messages.append(str(error))
    summary = f"Could not download {network_name}'s weights."
    details = dict.fromkeys(error_messages)
    raise UserError("\n".join([summary, *details, weights_file.download_hint]))


def read_soundnet(source: str | Path | None = None) -> Tree:
    """Returns `models.soundnet.SoundNet`'s variables, from `sound8.npy` or its directory."""
    return _read_published_weights("soundnet", source, _parse_soundnet)


def read_yamnet(source: str | Path | None = None) -> Tree:
    """Returns YAMNet's 4 MB of quantised arrays, from Google's `.tflite` file or its directory."""
    return _read_published_weights("yamnet", source, _parse_yamnet)


def unpack_yamnet_variables(quantised_weights: Tree) -> Tree:
    """Converts the result of `read_yamnet` to the float32 variables of `models.yamnet.Yamnet`."""

    def dequantise_tree(tree: Tree) -> Tree:
        if "scale" not in tree:
            return {name: dequantise_tree(subtree) for name, subtree in tree.items()}
        return {"kernel": tree["kernel"].astype(np.float32) * tree["scale"], "bias": tree["bias"]}

    params = dequantise_tree(quantised_weights["params"])
    return {"params": params, "constants": {"mel": quantised_weights["mel"]}}


def get_yamnet_class_names(quantised_weights: Tree) -> list[str]:
    """Returns the AudioSet class name of each of YAMNet's logits."""
    return np.asarray(quantised_weights["sounds"]).tobytes().decode().splitlines()


def _extract_member(member_name: str, archive_path: Path, output_path: str) -> None:
    # Only the member's checksum is known, since a server may repack the archive.
    try:
        with tarfile.open(archive_path) as archive:
            member = next(info for info in archive if Path(info.name).name == member_name)
            content = archive.extractfile(member).read()  # type: ignore[union-attr]
    # A corrupt archive can raise almost any exception.
    except Exception as error:
        raise UserError(f"The download is not an archive with {member_name}.") from error
    finally:
        archive_path.unlink()
    Path(output_path).write_bytes(content)


def _read_published_weights(
    name: str, source: str | Path | None, parse_file: Callable[[Path], Tree]
) -> Tree:
    """Parses `source`, a file or its directory. Downloads the file if `source` is empty."""
    network_name, filename, _, sources = weights_file = PUBLISHED_WEIGHTS[name]
    path = files.to_local_path(source) if source else download_weights(name)
    if path.is_dir():
        candidate_paths = [path / (member or Path(url).name) for url, member in sources]
        path = next(filter(Path.is_file, candidate_paths), path / filename)
    if not path.is_file():
        raise UserError(
            f"{network_name}'s weights are not at '{path}'.\n{weights_file.download_hint}"
        )
    try:
        return parse_file(path)
    # A corrupt pickle or FlatBuffer can raise almost any exception.
    except Exception as error:
        raise UserError(
            f"'{path}' does not contain {network_name}'s weights "
            f"({type(error).__name__}: {error}).\n{weights_file.download_hint}"
        ) from error


class _ArrayUnpickler(pickle.Unpickler):
    """Rejects every global except those that reconstruct NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"the pickle references the forbidden global {module}.{name}")


def _parse_soundnet(path: Path) -> Tree:
    from asc_jax.models.soundnet import LAYERS

    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        stored_layers = _ArrayUnpickler(file, encoding="latin1").load().item()
    variables: Tree = {"params": {}, "batch_stats": {}}
    for name, (input_count, output_count, kernel_size, _) in LAYERS.items():
        layer = stored_layers[name]
        kernel = validate_array(layer["weights"], kernel_size, 1, input_count, output_count)
        variables["params"][name] = {
            "kernel": kernel[:, 0],
            "bias": validate_array(layer["biases"], output_count),
            "gamma": validate_array(layer["gamma"], output_count),
            "beta": validate_array(layer["beta"], output_count),
        }
        variables["batch_stats"][name] = {
            key: validate_array(layer[key], output_count) for key in ("mean", "var")
        }
    return variables


def _parse_yamnet(path: Path) -> Tree:
    from asc_jax.models.yamnet import BAND_COUNT, BLOCKS, CLASS_COUNT, FFT_SIZE, STEM_WIDTH

    layers = _read_tflite_layers(path.read_bytes())

    def read_layer(*shape: int, is_depthwise: bool = False) -> Tree:
        (kernel, scale), (bias, bias_scale) = next(layers)
        # In the file, only a depthwise kernel has its output axis last.
        kernel = np.squeeze(kernel if is_depthwise else np.moveaxis(kernel, 0, -1)).copy()
        validate_array(kernel * scale, *shape)
        bias = validate_array(bias * bias_scale, shape[-1])
        return {"kernel": kernel, "scale": scale, "bias": bias}

    mel_matrix = read_layer(FFT_SIZE // 2 + 1, BAND_COUNT)["kernel"]
    params, input_count = {"stem": read_layer(3, 3, STEM_WIDTH)}, STEM_WIDTH
    for name, (output_count, _) in BLOCKS.items():
        params[name] = {
            "depthwise": read_layer(3, 3, input_count, is_depthwise=True),
            "pointwise": read_layer(input_count, output_count),
        }
        input_count = output_count
    params["logits"] = read_layer(input_count, CLASS_COUNT)
    # The class names are in a zip archive that is appended to the same file.
    with zipfile.ZipFile(path) as archive:
        class_name_bytes = np.frombuffer(archive.read("yamnet_label_list.txt"), np.uint8)
    quantised_weights = {"params": params, "mel": mel_matrix, "sounds": class_name_bytes}
    if len(get_yamnet_class_names(quantised_weights)) != CLASS_COUNT:
        raise ValueError(f"yamnet_label_list.txt does not list {CLASS_COUNT} classes")
    return quantised_weights


def _read_tflite_layers(content: bytes) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Yields each layer's kernel and bias in order, as pairs of values and quantisation scales."""
    import tflite

    model = tflite.Model.GetRootAs(content)
    graph, tensor_types, opcodes = model.Subgraphs(0), tflite.TensorType, tflite.BuiltinOperator
    dtypes = {tensor_types.FLOAT32: "<f4", tensor_types.INT8: "i1", tensor_types.INT32: "<i4"}

    def read_tensor(tensor: tflite.Tensor) -> tuple[np.ndarray, np.ndarray]:
        values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(dtypes[tensor.Type()])
        is_float = tensor.Type() == tensor_types.FLOAT32
        scale = [1] if is_float else tensor.Quantization().ScaleAsNumpy()
        return values.reshape(tensor.ShapeAsNumpy()), np.array(scale, np.float32)

    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        opcode = model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()
        if opcode in (opcodes.CONV_2D, opcodes.DEPTHWISE_CONV_2D, opcodes.FULLY_CONNECTED):
            yield [read_tensor(graph.Tensors(operator.Inputs(index))) for index in (1, 2)]
