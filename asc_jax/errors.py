"""`UserError`, argument validation, and the detection of user code in tracebacks."""

import re
import sysconfig
import traceback
from collections.abc import Collection
from typing import Any, NamedTuple


class IfMissing(NamedTuple):
    """The value that reproduces the behaviour of configs that predate a key."""

    value: object


class Range(NamedTuple):
    """The inclusive bounds of a config key, as `Annotated` metadata: see `asc_jax.schema`."""

    low: float
    high: float | str = float("inf")  # a string names the sibling key that holds the bound


class UserError(ValueError):
    """An invalid input or configuration, which the user can correct.

    The message names the parameter, its value and a remedy. The command line prints it without a
    traceback. It is a `ValueError`, and its subclasses can be pickled.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, pickle calls a subclass's constructor with only the message. That raises, and
        # a `multiprocessing` pool then hangs.
        return _unpickle_error, (type(self), *self.args), self.__dict__


def _unpickle_error(error_type: type[UserError], *args: object) -> UserError:
    return error_type.__new__(error_type, *args)


_SITE_PACKAGES_PATTERN = re.compile(r"[/\\](site|dist)-packages[/\\]")
_user_packages: set[str] = set()


def register_user_package(module_name: str) -> None:
    """Marks the installed package of `module_name` as user code rather than a library."""
    _user_packages.add(module_name.partition(".")[0])


def is_user_code(module_name: str, file_name: str) -> bool:
    """Returns whether a module is outside asc-jax, the standard library and site-packages."""
    package = module_name.partition(".")[0]
    if package in _user_packages or module_name.startswith("asc_jax.configs."):
        return True
    is_standard_library = file_name.startswith((sysconfig.get_path("stdlib"), "<"))
    return not (
        package == "asc_jax" or is_standard_library or _SITE_PACKAGES_PATTERN.search(file_name)
    )


def format_user_code_location(error: BaseException) -> str:
    """Returns "FILE, line N: " for the innermost user frame of `error`, or "" if there is none."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: "
    locations = [
        f"{frame.f_code.co_filename}, line {line_number}: "
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if is_user_code(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
    ]
    return locations[-1] if locations else ""


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    """Raises `UserError` if `value` is not in `choices`."""
    if value not in choices:
        raise UserError(f"{key} is {value!r}; choose from {', '.join(choices)}.")


def require_range(key: str, value: float | None, low: float, high: float = float("inf")) -> None:
    """Raises `UserError` if `value` is outside `[low, high]`. None is accepted."""
    if value is not None and not low <= value <= high:
        bounds = f"at least {low:g}" if high == float("inf") else f"from {low:g} to {high:g}"
        raise UserError(f"{key} is {value}; it must be {bounds}.")


def require_supported_format(path: object, version: object, max_version: int) -> None:
    """Raises `UserError` unless the format `version` is between 1 and `max_version`."""
    if version not in range(1, max_version + 1):
        raise UserError(
            f"{path} has format {version}, and this asc-jax reads up to format {max_version}. "
            "It was written by a newer asc-jax: upgrade to read it."
        )
