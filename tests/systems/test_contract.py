"""Capability declarations, and the module paths that are stored as strings."""

import pytest

from asc_jax.backbones.registry import BACKBONES
from asc_jax.storage import source_hash
from asc_jax.systems import Capability, System, extraction
from asc_jax.systems.baseline import Baseline
from asc_jax.systems.registry import SYSTEMS, is_superseded


@pytest.mark.parametrize("name", SYSTEMS.builtin_targets)
def test_built_in_system_declares_the_methods_that_it_overrides(name):
    system_type = SYSTEMS.load_component(name)
    assert "capabilities" in vars(system_type)
    method_names = "pure_extract", "embed", "extract_to_embed", "describe"
    for method_name, capability in zip(method_names, Capability, strict=True):
        method, default = (getattr(cls, method_name) for cls in (system_type, System))
        assert (capability in system_type.capabilities) == (method is not default)


def test_undeclared_capabilities_are_inherited_or_inferred_from_overrides():
    class EmbeddingMixin:
        def embed(self, arrays, clips):
            return {}

    class EmbeddingBaseline(EmbeddingMixin, Baseline):
        pass

    assert EmbeddingBaseline.capabilities == Capability.PURE_EXTRACT | Capability.EMBED
    assert Baseline.capabilities == Capability.PURE_EXTRACT
    assert not System.capabilities


def test_declared_capabilities_take_precedence_over_overrides():
    class ImpureBaseline(Baseline):
        capabilities = Capability(0)

    class DerivedBaseline(ImpureBaseline):
        pass

    assert not ImpureBaseline.capabilities and not DerivedBaseline.capabilities


def test_is_superseded_is_true_only_for_the_papers_systems():
    names = filter(is_superseded, [*SYSTEMS.builtin_targets, "unregistered"])
    assert set(names) == {"baseline", "dual_input", "layerwise", "end_to_end"}


@pytest.mark.parametrize("name", BACKBONES.builtin_targets)
def test_built_in_backbone_path_resolves(name):
    assert hasattr(BACKBONES.load_component(name), "pool")


@pytest.mark.parametrize("path", extraction.FEATURE_MODULES + extraction.TRAINING_MODULES)
def test_hashed_module_path_exists(path):
    assert source_hash.hash_source([path], require_unmodified=False) is not None
