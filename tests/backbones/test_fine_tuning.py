"""The `finetune` config: each backbone's pooling, and training on a small AST checkpoint."""

import jax
import numpy as np
import pytest

from asc_jax import UserError, experiment, get_config, load_model, schema
from asc_jax.backbones import register_backbone
from asc_jax.models import Ast, SoundNet
from asc_jax.models.transfer import ENCODERS
from asc_jax.models.whisper import WhisperEncoder
from asc_jax.models.yamnet import Yamnet
from asc_jax.systems import build_system
from asc_jax.systems.end_to_end_training import prepare_batch
from asc_jax.systems.registry import find_unused_keys
from asc_jax.training import register_loss, register_penalty
from tests.backbones import ast_checkpoint, reference
from tests.backbones.tone_task import make_tone_task
from tests.data import layouts
from tests.runs import harness

SMALL_OVERRIDES = {"train.epochs": 2, "train.frozen_epochs": 1, "train.batch_size": 6}

pytestmark = pytest.mark.usefixtures("reduced_step_counts")


@pytest.fixture(scope="module")
def make_ast_config(tmp_path_factory):
    directory = ast_checkpoint.write_checkpoint(tmp_path_factory.mktemp("ast"))
    defaults = {"backbone.name": "ast", "backbone.weights": directory, **SMALL_OVERRIDES}
    return lambda overrides: get_config("finetune", defaults | overrides)


def fit_tones(config, directory, assets=None):
    """Returns the system, and its arrays after all epochs."""
    system = build_system(config, assets)
    return system, system.fit(make_tone_task(system, directory)._replace(tuning=None)).arrays


def pool_in_numpy(output):
    """Maps `[steps, bands, maps]` to the mean and the standard deviation per half of the bands."""
    output = np.asarray(output, float)
    statistics = output.mean(axis=0), np.sqrt(output.var(axis=0) + 1e-4)
    halves = (half for values in statistics for half in np.array_split(values, 2) if len(half))
    return np.concatenate([half.mean(axis=0) for half in halves])


def assert_embeds_as(system, waveform, vectors):
    (actual,) = system.embed(None, [system.extract([waveform[:, None]])]).values()
    reference.assert_layers_close({"all": actual[0]}, {"all": np.concatenate(vectors)})


def test_ast_embedding_pools_the_outputs_of_transformers(make_ast_config):
    system = build_system(make_ast_config({}))
    assert system.segment_samples == 10_480  # the checkpoint's input, not `end_to_end.segment_s`
    stored_outputs = np.load(ast_checkpoint.REFERENCE_PATH)
    shape = ast_checkpoint.ROW_COUNT, ast_checkpoint.COLUMN_COUNT, -1
    vectors = [
        pool_in_numpy(stored_outputs[f"long/{name}"][2:].reshape(shape).swapaxes(0, 1))
        for name in ("embedding", "layer1", "layer2")
    ]
    vectors += [stored_outputs["long/pooled"], stored_outputs["long/logits"]]
    waveform = ast_checkpoint.generate_waveform(ast_checkpoint.SAMPLE_COUNTS["long"])
    assert_embeds_as(system, waveform[:10_480], vectors)


def test_yamnet_embedding_pools_the_steps_of_all_patches():
    overrides = {"backbone.weights": "random", "end_to_end.layers": "block1,block2"}
    overrides |= {"train.frozen_fraction": 0}
    system, waveform = build_system(get_config("finetune", overrides)), reference.make_noise(32_000)

    @jax.jit
    def compute_outputs(variables):
        outputs = Yamnet().apply(variables, waveform)
        return outputs["block1"], outputs["block2"]

    outputs = compute_outputs(system.backbone.variables)
    assert_embeds_as(system, waveform, [pool_in_numpy(np.vstack(output)) for output in outputs])


def test_fine_tuning_updates_every_whisper_layer(tmp_path):
    module = WhisperEncoder(layers=1, width=8, heads=2, hidden=8, positions=16)
    weights = jax.device_get(jax.jit(module.init)(jax.random.key(0), reference.make_noise(640)))
    overrides = {"backbone.name": "whisper", **SMALL_OVERRIDES}
    system, arrays = fit_tones(get_config("finetune", overrides), tmp_path, weights)
    for name, subtree in weights["params"].items():
        is_changed = jax.tree.map(np.not_equal, arrays["whisper"][name], subtree)
        assert any(map(np.any, jax.tree.leaves(is_changed))), name
    waveform = reference.make_noise(16 * 320)
    outputs = jax.jit(module.apply)(weights, waveform)
    vectors = [pool_in_numpy(outputs[name][:, None]) for name in ("embedding", "layer1")]
    assert_embeds_as(system, waveform, vectors)


SMALL_AST = Ast(layer_count=2, width=8, head_count=2, hidden_width=8, frame_count=16)
AST_RATE_FACTORS = {"embedding": 0.25, "layer1": 0.5, "layer2": 1, "final_norm": 1}


@pytest.mark.parametrize(
    ("name", "module", "expected"),
    [
        (
            "yamnet",
            Yamnet(),
            {"stem": 0, "block1": 0, "block2": 0, "logits": 1}
            | {f"block{number}": 2.0 ** (number - 13) for number in range(3, 14)},
        ),
        (
            "soundnet",
            SoundNet(),
            {"conv1": 0} | {f"conv{number}": 2.0 ** (number - 7) for number in range(2, 8)},
        ),
        (
            "whisper",
            WhisperEncoder(layers=1, width=8, heads=2, hidden=8),
            {"conv1": 0.5, "conv2": 0.5, "positions": 0.5, "layer1": 1, "final_norm": 1},
        ),
        ("ast", SMALL_AST, AST_RATE_FACTORS | {"logits_norm": 1, "logits": 1}),
        ("ast", SMALL_AST.clone(class_count=0), AST_RATE_FACTORS),
    ],
)
def test_rate_factors_follow_each_backbones_depth(name, module, expected):
    encoder = ENCODERS[name](module, (), "mean")
    assert encoder.compute_rate_factors(layer_decay=0.5, frozen_fraction=0.25) == expected
    inputs, method = np.zeros(16_000, np.float32), None
    if name == "yamnet":  # A call needs the pretrained filter bank.
        inputs, method = np.zeros((1, 96, 64), np.float32), "encode"
    variables = jax.eval_shape(lambda: module.init(jax.random.key(0), inputs, method=method))
    assert variables["params"].keys() == expected.keys()


def test_layers_move_in_proportion_to_their_learning_rates(make_ast_config, tmp_path):
    """With a constant gradient, each of Adam's updates equals the learning rate."""
    register_loss("target_sum", lambda logits, targets: targets.sum(axis=1))
    register_penalty("sum", lambda params, _: sum(map(np.sum, jax.tree.leaves(params["ast"]))))
    overrides = {"train.loss": "target_sum", "train.penalty": "sum", "train.layer_decay": 0.5}
    overrides |= {"train.frozen_fraction": 0.4, "train.backbone_learning_rate": 0.01}
    system, arrays = fit_tones(make_ast_config(overrides), tmp_path)
    elapsed_epochs = np.array([0.25, 0.75, 1.25, 1.75])
    rates = 0.01 * np.minimum(elapsed_epochs, 1) * np.cos(np.pi / 4 * elapsed_epochs) ** 2
    for name, factor in {"embedding": 0, "layer1": 0.5, "layer2": 1, "final_norm": 1}.items():
        changes = jax.tree.map(np.subtract, system.assets["params"][name], arrays["ast"][name])
        for change in jax.tree.leaves(changes):
            np.testing.assert_allclose(change, factor * rates.sum(), rtol=1e-3)


def test_accumulation_and_rematerialisation_do_not_change_the_result(make_ast_config, tmp_path):
    overrides = {"augment.mask_bands": 8, "train.backbone_learning_rate": 0.01}
    variants = {
        "reference": {},
        "accumulated": {"train.accumulation_steps": 3, "train.rematerialise": False},
        "no microphones": {"augment.microphones": 0},
        "no masks": {"augment.mask_bands": 0},
    }
    kernels = {}
    for name, variant in variants.items():
        _, arrays = fit_tones(make_ast_config(overrides | variant), tmp_path / name)
        kernels[name] = arrays["ast"]["layer1"]["expand"]["kernel"]
    differences = {name: abs(kernels[name] - kernels["reference"]).max() for name in variants}
    assert differences["accumulated"] < 1e-4
    assert min(differences["no microphones"], differences["no masks"]) > 1e-3


def test_soundnet_takes_mixup_but_no_spectrogram_mask():
    encoder = ENCODERS["soundnet"](module=None, layer_names=(), pooling="mean")
    options = schema.Augmentation(mixup=1.0, mask_frames=9, mask_bands=9)
    waveforms, targets = np.random.default_rng(0).normal(size=(3, 20)), np.eye(3)
    inputs, targets = prepare_batch(encoder, options, {}, waveforms, targets, 0)
    assert targets.max() < 1
    np.testing.assert_allclose(inputs[..., 0], targets @ waveforms, atol=1e-5)


def test_check_system_accepts_fine_tuned_ast(make_ast_config):
    experiment.check_system(make_ast_config({}))


def test_run_ignores_the_gain_and_can_initialise_another(make_ast_config, tmp_path):
    table = harness.write_dataset(tmp_path, channel_count=1, clips_per_class=4)
    overrides = {"data.source": table, "data.folds": 1, "protocol.refit": False}
    with harness.skip_reporting():
        experiment.run(make_ast_config(overrides), tmp_path / "source")
        overrides |= {"init_from": tmp_path / "source", "train.backbone_learning_rate": 0}
        experiment.run(make_ast_config(overrides), tmp_path / "run")
    source, run = (harness.read_model(tmp_path / name).folds[1] for name in ("source", "run"))
    jax.tree.map(np.testing.assert_array_equal, run.arrays["ast"], source.arrays["ast"])
    model = load_model(tmp_path / "run")
    waveform = sum(layouts.generate_tone(index, 7, 16_000, duration_s=1.5) for index in range(3))
    scores = [model.predict(gain * waveform, rate_hz=16_000).probabilities for gain in (0.3, 0.02)]
    np.testing.assert_allclose(*np.log(scores), atol=1e-3)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"backbone.name": "onnx"}, "is 'onnx', which cannot be fine-tuned"),
        ({"backbone.name": "filter_bank"}, "is 'filter_bank', which cannot be fine-tuned"),
        ({"end_to_end.layers": "conv7"}, "layers is 'conv7'; choose from block1"),
        ({"end_to_end.layers": "block4"}, "is 0.45, which freezes every layer"),
        ({"train.accumulation_steps": 3}, "is 3; it must divide config.train.batch_size=16"),
        ({"train.frozen_fraction": 1}, "frozen_fraction is 1.0; it must be from 0 to 0.99"),
        ({"augment.microphones": 2}, "microphones is 2.0; it must be from 0 to 1"),
    ],
)
def test_invalid_settings_are_rejected_by_name(overrides, message):
    register_backbone("filter_bank", lambda config, weights: None)
    config = get_config("finetune", overrides)
    if config.backbone.name == "yamnet":
        config.backbone.weights = "random"
    with pytest.raises(UserError, match=message):
        build_system(config)


def test_keys_without_effect_are_reported():
    keys = ["augment.mixup", "augment.mask_bands", "train.layer_decay", "train.epochs"]
    assert not find_unused_keys(get_config("finetune"), keys)
    assert list(find_unused_keys(get_config("soundnet_end_to_end"), keys)) == keys[1:2]
    frozen_config = get_config("finetune", {"end_to_end.fine_tune": False})
    assert list(find_unused_keys(frozen_config, keys)) == keys[:3]
