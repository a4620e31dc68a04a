import pkgutil
import re
import runpy
import tomllib
from importlib import metadata
from pathlib import Path

from asc_jax import __version__, configs, settings
from asc_jax.cli.flags import DESCRIPTION

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
MANUAL_TEXT = "\n".join(page.read_text() for page in PAGES)
CONFIG_KEYS = {
    key
    for name in settings.list_configs()
    for key in settings.list_keys(settings.load_config(name))
} | {f"backbone.{key}" for section in configs.backbone.SECTIONS.values() for key in vars(section)}


def test_every_config_key_has_a_row_in_the_manual():
    first_cells = re.findall(r"^\| ([^|]+) \|", MANUAL_TEXT, re.MULTILINE)
    assert (
        CONFIG_KEYS - {key for cell in first_cells for key in re.findall(r"`([\w.]+)`", cell)}
        == set()
    )


def test_every_override_in_the_manual_is_a_config_key():
    example_config = settings.load_config(str(ROOT / "examples/own_penalty.py"))
    valid_keys = CONFIG_KEYS.union(settings.list_keys(example_config))
    assert set(re.findall(r"--config\.([a-z_.]+)=", MANUAL_TEXT)) - valid_keys == set()


def test_readme_and_help_list_every_config():
    for text in (PAGES[0].read_text(), DESCRIPTION):
        text = re.sub(r"sys1`? to `?sys4", "sys1 sys2 sys3 sys4", text)
        assert [name for name in settings.list_configs() if name not in text] == []


def test_relative_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_link_anchors_name_headings():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text().lower()
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, path)


def test_changelog_and_citation_have_the_package_version():
    releases = re.findall(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == __version__
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_reference_is_up_to_date_and_documents_the_types_in_signatures():
    script_globals = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    reference = script_globals["REFERENCE_PATH"].read_text(encoding="utf-8")
    assert script_globals["render_reference"]() == reference, "run make reference"
    for type_name in ("Task", "Fitted", "Prediction", "Segment", "Gmm", "Run"):
        assert re.search(rf"^class {type_name}\b", reference, re.MULTILINE)


def test_imports_in_the_manual_and_examples_resolve():
    code = MANUAL_TEXT + "".join(path.read_text() for path in ROOT.glob("examples/*.py"))
    imports = re.findall(r"^from (asc_jax[\w.]*) import ([\w, ]+)$", code, re.MULTILINE)
    paths = [f"{module}.{name}" for module, names in imports for name in names.split(", ")]
    paths += re.findall(r"`(asc_jax(?:\.\w+)+)", MANUAL_TEXT)
    assert len(paths) > 40 and all(map(pkgutil.resolve_name, paths))


def test_cuda_extras_refer_to_existing_jax_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, jax_extra in {"cuda": "cuda13", "cuda12": "cuda12"}.items():
        assert project["optional-dependencies"][extra] == [f"jax[{jax_extra}]"]
        assert jax_extra in metadata.metadata("jax").get_all("Provides-Extra")
