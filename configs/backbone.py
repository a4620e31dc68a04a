"""The `config.backbone` section for each built-in backbone. Not a runnable config."""

from ml_collections import ConfigDict

from asc_jax import schema
from asc_jax.errors import require_choice

SECTIONS = {
    "soundnet": schema.SoundNetOptions("soundnet"),
    "whisper": schema.BackboneOptions("whisper", weights="openai/whisper-base"),
    "yamnet": schema.BackboneOptions("yamnet"),
    "ast": schema.AstOptions("ast", weights="MIT/ast-finetuned-audioset-10-10-0.4593"),
    "onnx": schema.OnnxOptions("onnx"),
}


def get_config(name: str) -> ConfigDict:
    require_choice("config.backbone.name", name, SECTIONS)
    return schema.build_section(SECTIONS[name]).lock()
