"""Source edits invalidate the cache entries that depend on them."""

import shutil

import jax
import numpy as np
import pytest
import soundfile

import asc_jax
from asc_jax import settings
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.corpus import Clip
from asc_jax.storage import source_hash
from asc_jax.storage.store import Store
from asc_jax.systems import System, build_system, extraction
from asc_jax.systems.registry import SYSTEMS
from tests.runs.harness import ROOT, make_flags, replace_in_file, spawn_training, train_system

RAMP_CLIPS = [Clip("ramp", Samples(np.linspace(0, 0.5, 12_000, dtype="f4"), 4000), digest="ab")]


class LengthSystem(System):
    """No setting affects its features, so its `feature_key` is empty."""

    rate_hz, views, fit = 4000, 1, None

    @property
    def feature_key(self):
        return {}

    def extract(self, blocks):
        return {"value": np.array(sum(map(len, blocks)))}

    def extract_views(self, blocks, rng):
        return [{"value": np.array(self.config.seed)}]


class PeakSystem(LengthSystem):
    def extract(self, blocks):
        return {"value": np.concatenate(list(blocks)).max()}


def test_systems_in_one_source_file_do_not_share_features(tmp_path, monkeypatch):
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(SYSTEMS, "registered_components", {"a": LengthSystem, "b": PeakSystem})
    for name, expected in {"a": 12_000, "b": 0.5}.items():
        config = settings.get_config("baseline", {"system": name})
        with extraction.open_shared_cache(config) as cache:
            assert cache.directory.is_relative_to(tmp_path)
            (features,) = extraction.ClipFeatures(build_system(config), RAMP_CLIPS, cache)
        assert features["value"] == expected


def test_empty_feature_key_still_distinguishes_durations_and_seeds(tmp_path):
    for number in (1, 2):
        system, cache = (
            LengthSystem(settings.get_config("baseline", {"seed": number})),
            Store(tmp_path),
        )
        (features,) = extraction.TruncatedClipFeatures(system, RAMP_CLIPS, cache, number)
        ((copy,),) = extraction.AugmentedClipFeatures(system, RAMP_CLIPS, cache)
        assert (features["value"], copy["value"]) == (4000 * number, number)


def test_feature_cache_is_invalidated_by_front_end_source_only(clip_table, tmp_path, monkeypatch):
    for name in ("asc_jax", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)  # The subprocesses import the package from the working directory.

    def train_and_stat_cache(run_number):
        flags = make_flags("baseline", clip_table, data__folds=1, gmm__iterations=1)
        process = spawn_training(
            *flags, f"--workdir=run{run_number}", ASC_JAX_CACHE=str(tmp_path / "cache")
        )
        stderr = process.communicate()[1]
        assert process.returncode == 0, stderr
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/stages/features/*")}

    initial_entries = train_and_stat_cache(1)
    replace_in_file(tmp_path / "asc_jax/report/page.py", "report.html", "page.html")
    assert train_and_stat_cache(2) == initial_entries
    replace_in_file(
        tmp_path / "asc_jax/features/spectral.py", "PREEMPHASIS = 0.97", "PREEMPHASIS = 0.5"
    )
    new_entries = train_and_stat_cache(3).keys() - initial_entries.keys()
    lowest_band_means = [
        np.mean([np.load(path)["log_mel"][..., 0].mean() for path in entries])
        for entries in (initial_entries, new_entries)
    ]
    assert len(new_entries) == len(initial_entries) == 36
    assert lowest_band_means[1] - lowest_band_means[0] == pytest.approx(
        2 * np.log(0.5 / 0.03), abs=0.3
    )


def test_feature_cache_is_invalidated_by_a_library_upgrade(tmp_path, monkeypatch):
    assert {jax.__version__, soundfile.__version__} < {*source_hash.get_library_versions().split()}
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path))
    config = settings.load_config("baseline")
    with extraction.open_shared_cache(config) as cache:
        cache.put("features", "clip", {"log_mel": np.zeros(1)})
    with extraction.open_shared_cache(config) as cache:
        assert cache.get("features", "clip") is not None
    monkeypatch.setattr(source_hash, "get_library_versions", lambda: "upgraded")
    with extraction.open_shared_cache(config) as cache:
        assert cache.get("features", "clip") is None


def test_plug_in_digest_covers_its_imports_and_requires_a_source_file(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/constants.py").write_text("GAIN = 1")
    (tmp_path / "lab/unused.py").write_text("GAIN = 1")
    (tmp_path / "lab/front.py").write_text("import numpy\nfrom .constants import GAIN")
    source = "class Custom:\n    def pool(self):\n        from lab import front"
    (tmp_path / "plug_in.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def compute_digest(file=tmp_path / "plug_in.py"):
        exec(compile(source, str(file), "exec"), scope := {"__name__": "plug_in"})
        return source_hash.hash_source([], [scope["Custom"]])

    assert compute_digest() is None  # The file is newer than asc_jax.IMPORT_TIME_NS.
    monkeypatch.setattr(asc_jax, "IMPORT_TIME_NS", 2**63)
    initial_digest = compute_digest()
    replace_in_file(tmp_path / "lab/unused.py", "1", "2")
    assert compute_digest() == initial_digest is not None
    replace_in_file(tmp_path / "lab/constants.py", "1", "2")
    assert compute_digest() not in (initial_digest, None)
    assert compute_digest("<stdin>") is None


def test_digest_of_class_without_methods_covers_the_registering_file(tmp_path, monkeypatch):
    monkeypatch.setattr(asc_jax, "IMPORT_TIME_NS", 2**63)
    path = tmp_path / "my-packages/plug_in.py"
    path.parent.mkdir()
    path.write_text(
        "from asc_jax.configs.baseline import get_config\n"
        "from asc_jax.systems import baseline, register_system\n"
        "class Custom(baseline.Baseline): GAIN = 1\n"
        "register_system('gain', Custom)"
    )
    config = settings.load_config(str(path))
    config.system = "gain"
    initial_digest = extraction.compute_code_digest(config)
    replace_in_file(path, "GAIN = 1", "GAIN = 2")
    assert initial_digest is not None
    assert extraction.compute_code_digest(config) not in (initial_digest, None)


def test_cache_is_disabled_without_a_source_digest(clip_table, tmp_path, monkeypatch):
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extraction, "compute_code_digest", lambda *_, **__: None)
    results = train_system("baseline", clip_table, tmp_path / "run", data__folds=1)
    assert results["accuracy"] > 0.9
    assert not (tmp_path / "cache/stages").exists()
