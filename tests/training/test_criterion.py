"""Registered losses and penalties: their values, their validation, and the hashes of their code."""

import functools
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax import UserError, get_config
from asc_jax.storage.source_hash import hash_callable
from asc_jax.systems import build_system
from asc_jax.training import balancing_cost, register_loss, register_penalty
from asc_jax.training.criterion import Criterion

PARAMS = {"first": {"kernel": np.array([[1.0, -3.0], [0.5, 0.5]])}, "output": {"bias": np.ones(2)}}
SOURCE = """
import functools
import jax
import numpy as np

SCALE, WEIGHTS, CALLS = 2.0, np.array([1.0, 2.0]), []

@jax.jit
def square(x):
    return x**2

class Shift:
    def __init__(self, offset):
        self.offset = offset
    def __call__(self, x):
        return x + self.offset

def compute_penalty(params, initial_params, shift, power=3, *, gain):
    CALLS.append(1)  # a comment
    return gain * SCALE * sum(shift(square(w)) ** power for w in WEIGHTS if w not in {"a", "b"})

penalty = functools.partial(compute_penalty, shift=Shift(5), gain=7)
"""


def build_criterion(loss="cross_entropy", penalty="none", **options):
    return Criterion.from_config(SimpleNamespace(loss=loss, penalty=penalty), options)


def compute_distance(params, initial_params, *, strength):
    differences = jax.tree.leaves(jax.tree.map(jnp.subtract, params, initial_params))
    return strength * sum(jnp.square(difference).sum() for difference in differences)


def load_penalty(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace["penalty"]


@given(st.integers(0, 99), st.floats(0, 10), st.booleans())
def test_built_in_penalty_equals_the_balancing_cost(seed, alpha, is_signed):
    kernel, initial_kernel = np.random.default_rng(seed).normal(size=(2, 5, 3))
    criterion = build_criterion(penalty="balancing", alpha=alpha, beta=2, signed_scale=is_signed)
    variables = criterion.add_initial_params({"params": {"first": {"kernel": initial_kernel}}})
    penalty = criterion.compute_penalty(variables | {"params": {"first": {"kernel": kernel}}})
    assert penalty == balancing_cost(kernel, initial_kernel, alpha, 2, signed=is_signed)


def test_penalty_receives_all_initial_parameters_and_its_options():
    register_penalty("distance", compute_distance)
    criterion = build_criterion(penalty="distance", strength=0.5)
    variables = criterion.add_initial_params({"params": PARAMS})
    variables["params"] = jax.tree.map(lambda array: array + 2, PARAMS)
    assert criterion.compute_penalty(variables) == 0.5 * 6 * 2**2


def test_loss_receives_one_hot_targets_for_class_indices():
    register_loss("true_logit", lambda logits, targets: -(logits * targets).sum(axis=1))
    logits, labels = np.arange(6.0).reshape(2, 3), np.array([2, 0])
    assert build_criterion("true_logit").compute_losses(logits, labels).tolist() == [-2, -3]


def test_entry_points_provide_losses_and_penalties(tmp_path, monkeypatch):
    (directory := tmp_path / "objectives-1.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: objectives\nVersion: 1\n")
    (directory / "entry_points.txt").write_text(
        "[asc_jax.losses]\ninstalled = objectives:loss\n"
        "[asc_jax.penalties]\ninstalled = objectives:penalty\n"
    )
    (tmp_path / "objectives.py").write_text(
        "def loss(logits, targets): return logits[:, 0]\n"
        "def penalty(params, initial_params, value): return value\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("objectives") == "1"
    criterion = build_criterion("installed", "installed", value=4.0)
    assert criterion.compute_losses(np.eye(2), np.eye(2)).tolist() == [1, 0]
    assert criterion.compute_penalty({"params": PARAMS}) == 4


def test_results_of_invalid_shape_and_exceptions_are_explained():
    register_loss("mean", lambda logits, targets: logits.mean())
    with pytest.raises(
        UserError, match=r"(?s)loss 'mean'.*shape \[\], not \[2\].*\[batch\] losses"
    ):
        build_criterion("mean").compute_losses(np.eye(2), np.eye(2))
    for function, message in [
        (lambda params, _: params["output"]["bias"], r"shape \[2\], not \[\]"),
        (lambda params, _: None, "returns a NoneType"),
        (lambda params, _: params["Dense_0"], r"line \d+: KeyError.*\n.*keys 'first', 'output'"),
    ]:
        register_penalty("invalid", function)
        with pytest.raises(UserError, match=f"the penalty 'invalid' failed.*{message}"):
            build_criterion(penalty="invalid").compute_penalty({"params": PARAMS})


@pytest.mark.parametrize(
    "config_name, overrides, message",
    [
        ("sys4", {"train.loss": "hinge"}, "train.loss is 'hinge'; choose from cross_entropy"),
        ("mobile", {"train.penalty": "l1"}, "choose from none, balancing.*\n.*register_penalty"),
        ("soundnet_end_to_end", {"train.penalty": "distance"}, "missing.*'strength'"),
        ("sys4", {"train.penalty": "distance", "penalty.strenght": 1}, r"keys \['strenght'\]"),
        ("mobile", {"penalty.strength": 1}, "do not fit the penalty 'none'"),
        ("sys4", {"penalty.alpha": 1}, "Set config.balancing instead"),
        ("sys4", {"network.kind": "cnn"}, "choose from mlp, resnet.*\n.*register_network"),
    ],
)
def test_invalid_config_is_rejected_before_training(config_name, overrides, message):
    register_penalty("distance", compute_distance)
    with pytest.raises(UserError, match=message):
        build_system(get_config(config_name, overrides))


def test_registration_rejects_built_in_names_and_values():
    with pytest.raises(UserError, match="reserved for a built-in penalty"):
        register_penalty("balancing", compute_distance)
    with pytest.raises(UserError, match="function is a float"):
        register_loss("constant", 1.0)


def test_penalty_section_accepts_new_keys_in_a_locked_config():
    config = get_config("sys4", {"penalty.is_signed": "true", "penalty.layer": "last"})
    config.penalty.strength = 0.5
    assert config.penalty.to_dict() == {"is_signed": True, "layer": "last", "strength": 0.5}
    assert get_config("mobile").penalty.to_dict() == {} and config.train.is_locked


@pytest.mark.parametrize(
    "old_text, new_text",
    [
        ("gain * SCALE", "gain + SCALE"),
        ("= 2.0,", "= 2.5,"),
        ("[1.0, 2.0]", "[1.0, 3.0]"),
        ("x**2", "x**4"),
        ("x + self", "x - self"),
        ("Shift(5)", "Shift(6)"),
        ("power=3", "power=4"),
        ("gain=7", "gain=8"),
        ("** power for", "* power for"),
    ],
)
def test_hash_covers_helpers_constants_and_bound_arguments(old_text, new_text):
    edited_source = SOURCE.replace(old_text, new_text)
    assert hash_callable(load_penalty(edited_source)) != hash_callable(load_penalty(SOURCE))


def test_hash_ignores_comments_unused_code_calls_and_the_process():
    expected = hash_callable(penalty := load_penalty(SOURCE))
    penalty(None, None)
    assert hash_callable(functools.partial(penalty)) == expected
    source = "SEED = 1\n" + SOURCE.replace("a comment", "another comment")
    source += "from asc_jax.storage.source_hash import hash_callable\nprint(hash_callable(penalty))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == expected
