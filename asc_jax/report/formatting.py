"""Formats numbers and user-supplied text for display, and renders HTML templates."""

import functools
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import jinja2

from asc_jax import __version__
from asc_jax.storage import files

MISSING_VALUE = "-"
FUSION_RULE_LABELS = {"sum": "summed scores", "vote": "majority vote", "learned": "learned weights"}


def format_percent(fraction: float | None) -> str:
    # The offset makes ties round up regardless of floating-point error.
    return MISSING_VALUE if fraction is None else f"{100 * fraction + 1e-5:.1f}"


def format_difference(difference: float | None) -> str:
    """Formats a difference of fractions in signed percentage points."""
    return MISSING_VALUE if difference is None else f"{100 * difference:+.1f}"


def format_interval(bounds: Sequence[float] | None) -> str:
    """Formats an interval of fractions in percent, without the percent sign."""
    return MISSING_VALUE if bounds is None else " to ".join(map(format_percent, bounds))


def format_difference_interval(bounds: Sequence[float] | None) -> str:
    return MISSING_VALUE if bounds is None else " to ".join(map(format_difference, bounds))


def describe_interval(bounds: Sequence[float] | None) -> str:
    """Returns a phrase such as "95% confidence interval 61.2 to 70.4%"."""
    if not bounds:
        return "one group, so no confidence interval"
    return f"95% confidence interval {format_interval(bounds)}%"


def format_decimal(value: float | None) -> str:
    return MISSING_VALUE if value is None else f"{value:.3f}"


def format_duration(duration_s: float | None) -> str:
    if duration_s is None:
        return MISSING_VALUE
    for unit, unit_s, limit_s in (("ms", 1e-3, 0.9995), ("s", 1, 120), ("min", 60, 7200)):
        if duration_s < limit_s:
            return f"{duration_s / unit_s:.3g} {unit}"
    return f"{duration_s / 3600:.1f} h"


def format_bytes(byte_count: float | None) -> str:
    if byte_count is None:
        return MISSING_VALUE
    for unit, unit_bytes, limit_bytes in (("kB", 1e3, 9.995e5), ("MB", 1e6, 9.995e8)):
        if byte_count < limit_bytes:
            return f"{byte_count / unit_bytes:.3g} {unit}"
    return f"{byte_count / 1e9:.3g} GB"


def format_integer(value: int | None) -> str:
    """Formats `value` without rounding, so that it can be compared with a complexity limit."""
    return MISSING_VALUE if value is None else f"{value:,}"


def format_config_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(format_config_value, value))})"
    if isinstance(value, float):
        return f"{value:.6g}"
    return MISSING_VALUE if value is None else str(value)


def format_count(count: int, noun: str) -> str:
    """Returns `count` and `noun`, pluralised unless `count` is 1."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def sanitise_text(text: str, max_length: int | None = None) -> str:
    """Escapes control characters, which break XML and terminals, and truncates to `max_length`."""
    text = "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs", "Cn") else char
        for char in text
    )
    if max_length is None or len(text) <= max_length:
        return text
    # Similar names usually differ in a prefix or suffix, so the middle is dropped.
    return f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"


@functools.cache  # The environment caches its compiled templates.
def _get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        *(format_percent, format_interval, describe_interval, format_decimal, format_duration),
        *(format_bytes, format_integer, format_config_value, format_count, sanitise_text),
    )
    environment.filters |= {function.__name__: function for function in filters}
    return environment


def write_page(path: Path, template_name: str, **context: object) -> None:
    """Renders a template with HTML autoescaping and writes it to `path`."""
    template = _get_template_environment().get_template(template_name)
    html = template.render(version=__version__, **context)
    # A file name that is not valid UTF-8 contains surrogates, which cannot be encoded.
    files.write_text(path, html.encode(errors="backslashreplace").decode())
