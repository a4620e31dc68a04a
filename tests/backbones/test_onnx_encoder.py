import shutil

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, strategies
from onnx import TensorProto, helper, numpy_helper

import asc_jax
from asc_jax import experiment
from asc_jax.backbones import load_backbone
from asc_jax.errors import UserError
from asc_jax.models import whisper
from asc_jax.storage import files, onnx_graphs
from tests.backbones.reference import (
    assert_layers_close,
    make_backbone_config,
    make_noise,
    pool_layers,
)
from tests.runs import harness

RATE_HZ, FRAME_LENGTH, MAP_COUNT = 8000, 40, 6
KERNEL = np.random.default_rng(0).normal(size=(MAP_COUNT, 1, FRAME_LENGTH)).astype(np.float32)


def parse_model(signature, body, **initialisers):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> encoder {signature} {{ {body} }}'
    )
    tensors = (numpy_helper.from_array(array, name) for name, array in initialisers.items())
    model.graph.initializer.extend(tensors)
    return model


def make_encoder(length="samples"):
    """Returns a graph with outputs `[batch, maps, steps]`, `[batch, steps, maps]` and a vector."""
    return parse_model(
        f"(float[batch, {length}] wave) => "
        "(float[b, m, s] maps, float[b, s, m] steps, float[b, m] vector, int64[3] sizes)",
        f"""channel = Unsqueeze(wave, one)
        linear = Conv<strides = [{FRAME_LENGTH}]>(channel, kernel)
        maps = Abs(linear)
        steps = Transpose<perm = [0, 2, 1]>(maps)
        vector = ReduceMax<keepdims = 0>(steps, one)
        sizes = Shape(maps)""",
        kernel=KERNEL,
        one=np.array([1]),
    )


def run_reference(waveform):
    frames = waveform[: len(waveform) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH)
    steps = np.abs(frames @ KERNEL[:, 0].T)
    return {"maps": steps, "steps": steps, "vector": steps.max(0, keepdims=True)}


def load_file(path, **options):
    config = make_backbone_config("onnx", path)
    config.update({"rate_hz": RATE_HZ} | options)
    return load_backbone(config)


def load_graph(model, directory, **options):
    (directory / "encoder.onnx").write_bytes(model.SerializeToString())
    return load_file(directory / "encoder.onnx", **options)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return load_graph(make_encoder(), tmp_path_factory.mktemp("onnx"), window_s=2.0)


@given(strategies.integers(8000, 16_000), strategies.sampled_from(["sum", "max", "mean_std"]))
def test_pool_matches_numpy_in_every_output_layout(backbone, sample_count, pooling):
    channels = np.stack([make_noise(sample_count, seed) for seed in range(2)], axis=1)
    expected = pool_layers(run_reference(channels.mean(axis=1)), pooling)
    assert_layers_close(backbone.pool(np.array_split(channels, 3), pooling), expected)


def test_pool_weights_each_window_by_its_new_samples(backbone):
    waveform = make_noise(20_000)
    first_window, last_window = run_reference(waveform[:16_000]), run_reference(waveform[4000:])
    layers = {
        name: np.vstack([first_window[name]] * 4 + [last_window[name]]) for name in backbone.taps
    }
    actual = backbone.pool([waveform[:, None]], "mean_std")
    assert_layers_close(actual, pool_layers(layers, "mean_std"))


@pytest.mark.parametrize("length", [4000, "samples"])
def test_short_clip_is_repeated_to_a_fixed_length(tmp_path, length):
    options = {} if length == 4000 else {"fixed_length": True, "window_s": 0.5}
    with pytest.raises(UserError, match=r"'maps' has the shape \[1, 6, 100\].*feature_axes"):
        load_graph(make_encoder(length), tmp_path, **options)
    backbone = load_graph(make_encoder(length), tmp_path, feature_axes=(1, -1, 1), **options)
    waveform = make_noise(1000)
    expected = pool_layers(run_reference(np.tile(waveform, 4)), "sum")
    actual = backbone.pool([waveform[:, None]], "sum")
    assert_layers_close(actual, {name: values / 4 for name, values in expected.items()})


def test_outputs_may_be_intermediate_values_of_standardised_audio(tmp_path):
    model = make_encoder()
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "/conv.0/Conv_output_0"
    outputs = ("/conv.0/Conv_output_0",)
    backbone = load_graph(model, tmp_path, outputs=outputs, front_end="standardise")
    waveform = make_noise(8000) + 0.3
    frames = ((waveform - waveform.mean()) / waveform.std()).reshape(-1, FRAME_LENGTH)
    expected = {"conv_0_Conv_output_0": (frames @ KERNEL[:, 0].T).max(0)}
    assert_layers_close(backbone.pool([waveform[:, None]], "max"), expected)


def test_further_inputs_get_masks_lengths_and_constants(tmp_path):
    model = parse_model(
        "(float[1] gain, float16[b, 1, n] wave, int64[b, n] attention_mask, int32[b] lengths) "
        "=> (float[4] statistics)",
        """samples = Cast<to = 1>(wave)
        mask = Cast<to = 1>(attention_mask)
        length = Cast<to = 1>(lengths)
        peak = ReduceMax(samples)
        total = ReduceSum(mask)
        flat_peak = Reshape(peak, one)
        flat_total = Reshape(total, one)
        statistics = Concat<axis = 0>(gain, flat_peak, flat_total, length)""",
        one=np.array([1]),
    )
    for inputs in ((), ("gain=2.5",), ("gain=high", "lengths=length"), ("gain=1", "lengths")):
        with pytest.raises(UserError, match=r"config\.backbone\.inputs is .*lengths tensor\(int32"):
            load_graph(model, tmp_path, inputs=inputs)
    backbone = load_graph(model, tmp_path, inputs=("gain=2.5", "lengths=length"))
    actual = backbone.pool([np.full((9000, 1), 0.25, np.float32)], "max")
    np.testing.assert_array_equal(actual["statistics"], [2.5, 0.25, 9000, 9000])


def test_whisper_front_end_feeds_bands_by_frames(tmp_path):
    model = parse_model(
        "(float[b, 128, 50] features) => (float[b, 50, 128] states)",
        "states = Transpose<perm = [0, 2, 1]>(features)",
    )
    with pytest.raises(UserError, match=r"front_end is 'none'.*\['b', 128, 50\]"):
        load_graph(model, tmp_path)
    backbone = load_graph(model, tmp_path, front_end="whisper", rate_hz=None)
    waveform = make_noise(8000)
    log_mel = jax.jit(whisper.compute_log_mel, static_argnames="band_count")
    expected = pool_layers({"states": log_mel(waveform, band_count=128)}, "mean_std")
    assert_layers_close(backbone.pool([waveform[:, None]], "mean_std"), expected)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rate_hz": None}, r"config\.backbone\.rate_hz=16000"),
        ({"front_end": "whisper"}, "rate_hz is 8000"),
        ({"front_end": "whisper", "rate_hz": None}, "front_end is 'whisper'"),
        ({"outputs": ("hidden",)}, r"outputs is \('hidden',\).*maps, steps, vector"),
        ({"outputs": ("sizes",)}, "'sizes' is empty, or is not a floating-point"),
        ({"outputs": ("maps", "maps")}, "two outputs with the layer name 'maps'"),
        ({"feature_axes": (1, 2)}, r"feature_axes is \(1, 2\)"),
        ({"feature_axes": (1,)}, r"'steps' has the shape .* one of \[2\]"),
        ({"outputs": ("channel",), "fixed_length": True}, "80,000 features"),
        ({"rate_hz": 4000, "window_s": 0.001}, "window_s is 0.001"),
        ({"weights": ""}, "weights is '', .* not a file"),
        ({"weights": __file__}, "cannot be used as an ONNX encoder"),
    ],
)
def test_invalid_option_is_named(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        load_graph(make_encoder(), tmp_path, **options)


def test_graph_that_fails_names_the_length_keys(tmp_path):
    signature = "(float[n] wave) => (float[4] frame)"
    with pytest.raises(UserError, match=r"(?s)fails on inputs.*config\.backbone\.fixed_length"):
        load_graph(
            parse_model(signature, "frame = Reshape(wave, size)", size=np.array([4])), tmp_path
        )
    with pytest.raises(UserError, match="ONNX Runtime rejects the graph"):
        load_graph(parse_model(signature, "frame = Unknown(wave)"), tmp_path)
    with pytest.raises(UserError, match="EPContext"):
        load_graph(parse_model(signature, "frame = EPContext(wave)"), tmp_path)


def make_external_encoder(location, container="initialiser", **entries):
    """Returns `make_encoder()` with its kernel in the file `location`, after 4 other bytes."""
    model = make_encoder()
    kernel = TensorProto(name="kernel", data_type=TensorProto.FLOAT, dims=KERNEL.shape)
    kernel.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": location, "offset": 4} | entries).items():
        kernel.external_data.add(key=key, value=str(value))
    del model.graph.initializer[0]
    node = helper.make_node("Constant", [], ["kernel"], value=kernel)
    if container == "initialiser":
        model.graph.initializer.append(kernel)
        return model
    if container == "subgraph":
        node.output[0] = "branch_kernel"
        output = helper.make_tensor_value_info("branch_kernel", TensorProto.FLOAT, KERNEL.shape)
        branch = helper.make_graph([node], "branch", [], [output])
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "condition"))
        node = helper.make_node(
            "If", ["condition"], ["kernel"], then_branch=branch, else_branch=branch
        )
    if container == "function":
        arguments = "local", "GetKernel", [], ["kernel"], [node], model.opset_import
        model.functions.append(helper.make_function(*arguments))
        model.opset_import.append(helper.make_opsetid("local", 1))
        node = helper.make_node("GetKernel", [], ["kernel"], domain="local")
    model.graph.node.insert(0, node)
    return model


@pytest.fixture
def graph_directory(tmp_path):
    """A directory with `data/kernel.bin`. Its parent and its sibling each have another copy."""
    for name in ("graph/data/kernel.bin", "graph-2/kernel.bin", "kernel.bin"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"skip" + KERNEL.tobytes())
    (tmp_path / "graph/link.bin").symlink_to(tmp_path / "kernel.bin")
    (tmp_path / "graph/linked").symlink_to(tmp_path / "graph-2")
    return tmp_path / "graph"


@pytest.mark.parametrize("container", ["initialiser", "attribute", "subgraph", "function"])
def test_external_data_is_saved_and_confined_to_the_directory(graph_directory, container):
    outside_locations = "../kernel.bin", "data/../../kernel.bin", "../graph-2/kernel.bin"
    absolute_location = graph_directory.parent / "kernel.bin"
    for location in (*outside_locations, absolute_location, "link.bin", "linked/kernel.bin"):
        with pytest.raises(UserError, match=r"config\.backbone\.weights.*resolves outside"):
            load_graph(make_external_encoder(location, container), graph_directory)
    backbone = load_graph(make_external_encoder("data/kernel.bin", container), graph_directory)
    shutil.rmtree(graph_directory)
    config, waveform = make_backbone_config("onnx", "deleted"), make_noise(9000)
    config.rate_hz = RATE_HZ
    reloaded_backbone = load_backbone(config, backbone.weights)
    assert reloaded_backbone.identity == backbone.identity
    expected = pool_layers(run_reference(waveform), "sum")
    assert_layers_close(reloaded_backbone.pool([waveform[:, None]], "sum"), expected)


def test_graph_and_data_may_be_links_into_one_directory(graph_directory):
    blob_path = graph_directory.with_name("graph-2") / "blob"
    blob_path.write_bytes(make_external_encoder("linked/kernel.bin").SerializeToString())
    (graph_directory / "model.onnx").symlink_to(blob_path)
    (kernel,) = load_file(graph_directory / "model.onnx").weights["parameters"].values()
    np.testing.assert_array_equal(kernel, KERNEL)


def test_missing_truncated_or_oversized_data_is_rejected(graph_directory, monkeypatch):
    for location, entries, message in (
        ("data", {}, "'data' is not a file"),
        ("data/kernel.bin", {"length": 10**12}, "has no bytes 4 to"),
        ("data/kernel.bin", {"offset": -4}, "has no bytes -4 to"),
        ("data/kernel.bin", {"length": 8}, "cannot reshape"),
    ):
        with pytest.raises(UserError, match=message):
            load_graph(make_external_encoder(location, **entries), graph_directory)
    monkeypatch.setattr(onnx_graphs, "MAX_BYTE_COUNT", 1000)
    with pytest.raises(UserError, match="the limit is 1,000"):
        load_graph(make_external_encoder("data/kernel.bin"), graph_directory)


def test_saved_graph_may_not_refer_to_any_file():
    content = make_external_encoder("kernel.bin", "subgraph").SerializeToString()
    with pytest.raises(UserError, match="'kernel' refers to a file"):
        onnx_graphs.serialise_graph({"graph": np.frombuffer(content, np.uint8), "parameters": {}})


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_parameters_of_any_type_are_counted_and_restored(tmp_path, dtype):
    model, array = make_encoder(), np.arange(-3, 4).astype(dtype)
    model.graph.initializer.append(numpy_helper.from_array(array, "quantised"))
    onnx.save(model, tmp_path / "encoder.onnx")
    files.write_tree(tmp_path / "tree.npz", onnx_graphs.read_graph(str(tmp_path / "encoder.onnx")))
    tree = files.read_tree(tmp_path / "tree.npz")
    assert sum(map(np.size, tree["parameters"].values())) == KERNEL.size + 7
    restored_model = onnx.load_from_string(onnx_graphs.serialise_graph(tree))
    assert restored_model.graph.initializer == model.graph.initializer


def test_scenes_predicts_in_a_new_process_without_the_file(tmp_path, monkeypatch):
    table_path = harness.write_dataset(tmp_path / "clips", clips_per_class=6)
    graph_path, workdir = tmp_path / "encoder.onnx", tmp_path / "run"
    onnx.save(make_encoder(), graph_path)
    overrides = {"backbone.name": "onnx", "backbone.weights": graph_path, "scenes.views": 0}
    overrides |= {"backbone.rate_hz": RATE_HZ, "backbone.outputs": "steps,vector"}
    config = asc_jax.get_config("scenes", overrides | {"data.source": table_path, "data.folds": 1})
    experiment.check_system(config)
    with harness.skip_reporting():
        experiment.run(config, workdir)
    graph_path.unlink()
    filenames, _, expected = harness.read_predictions(workdir)
    process = harness.spawn_command("predict", "--model", workdir, table_path.parent / filenames[0])
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    row = harness.parse_table(output)[1][0]
    np.testing.assert_allclose(np.array(row[-3:], float), expected[0], atol=1e-3)

    model = asc_jax.load_model(workdir)
    arrays = jax.tree.leaves([KERNEL, model.ensemble.saved_model.folds[1].arrays])
    complexity = harness.read_results(workdir)["complexity"]
    assert complexity["parameters"] == sum(map(np.size, arrays))
    with pytest.raises(UserError, match=r"config\.backbone\.name='onnx'.*apply and export"):
        model.apply(make_noise(RATE_HZ))
    monkeypatch.delattr("asc_jax.inference.export._convert_in_subprocess")
    with pytest.raises(UserError, match=r"cannot be exported.*config\.backbone\.name='onnx'"):
        model.export(tmp_path / "model.onnx")
