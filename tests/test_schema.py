"""Building, reading and checking config sections."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from asc_jax import UserError, schema
from asc_jax.errors import Range


@dataclass(frozen=True)
class Options:
    kind: Literal["mlp", "resnet"] = "mlp"
    width: Annotated[int, Range(1, 8)] = 4
    rank: Annotated[int | None, Range(2, "width")] = None
    degrees: Annotated[tuple[int, ...], Range(1)] = (3, 4)
    loss: Annotated[str, schema.IfMissing("nll")] = "focal"


@dataclass(frozen=True)
class Config:
    network: Options = Options()


def test_build_section_round_trips_and_types_its_placeholders():
    config = schema.build_section(Config())
    schema.check_section(Config, config)
    assert schema.read_section(Config, config) == Config()
    assert config.network.get_type("rank") is int


def test_read_section_never_fills_a_missing_key_with_its_default():
    values = {"kind": "mlp", "width": 4, "rank": None, "degrees": [3, 4]}
    assert schema.read_section(Options, values) == Options(loss="nll")
    del values["width"]
    with pytest.raises(KeyError, match="width"):
        schema.read_section(Options, values)


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("kind", "cnn", "is 'cnn'; choose from mlp, resnet"),
        ("width", 9, "is 9; it must be from 1 to 8"),
        ("width", None, "is None; it needs one or more numbers"),
        ("rank", 5, "is 5; it must be from 2 to 4"),
        ("degrees", (3, 0), "is 0; it must be at least 1"),
        ("degrees", (), r"is \(\); it needs one or more numbers"),
    ],
)
def test_check_section_names_the_key_the_value_and_the_valid_values(name, value, message):
    config = schema.build_section(Config())
    config.network[name] = value
    with pytest.raises(UserError, match=rf"config\.network\.{name} {message}"):
        schema.check_section(Config, config)
