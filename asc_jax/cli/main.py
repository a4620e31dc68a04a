"""The entry point: parses flags, runs a command, and converts expected errors to messages."""

import errno
import gc
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from asc_jax.cli.flags import COMMANDS, parse_flags
from asc_jax.errors import UserError, format_user_code_location
from asc_jax.progress import ProgressBar, logger

_OUT_OF_MEMORY_PATTERN = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory")
_INTERRUPTED_MESSAGE = "interrupted. Repeat the command to resume."
_SIGINT_EXIT_STATUS, _SIGPIPE_EXIT_STATUS = 130, 141


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def main(arguments: Sequence[str], after_imports: Callable[[], None] = lambda: None) -> int:
    """Runs one command line and returns its exit status."""
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
    try:
        flags = parse_flags(arguments)
        handle_command = COMMANDS[flags.command].import_handler()
        after_imports()
        return handle_command(flags) or 0
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python would raise again when flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_EXIT_STATUS
    except (UserError, OSError) as error:
        logger.error("%s%s", format_user_code_location(error), _format_error(error))
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        logger.error("%s%s", format_user_code_location(error), _format_memory_error(error))
        return 1
    except KeyboardInterrupt:
        logger.error(_INTERRUPTED_MESSAGE)
        return _SIGINT_EXIT_STATUS


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        directory = Path(error.filename).parent if error.filename else "the output"
        return (
            f"the disk that contains {directory} is full ({error.strerror}). Free some space, and "
            "repeat the command. `asc-jax cache` shows the size of the cache."
        )
    return str(error)


def _format_memory_error(error: Exception) -> str:
    label = ProgressBar.latest_label
    stage = f"at the stage '{label}'" if label else "before the first stage"
    return f"out of memory {stage}: {str(error) or 'MemoryError'}"


def _handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    """Exits on a Ctrl-C in a garbage collection hook such as JAX's, which Python would ignore."""
    if unraisable.exc_type is KeyboardInterrupt:
        logger.error(_INTERRUPTED_MESSAGE)
        os._exit(_SIGINT_EXIT_STATUS)
    sys.__unraisablehook__(unraisable)


def run() -> None:
    """Runs the command in `sys.argv` and exits with its status."""
    sys.unraisablehook = _handle_unraisable
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    # Imports create many objects that are never freed, which each collection would traverse.
    gc.disable()
    exit_status = main(sys.argv[1:], _resume_garbage_collection)
    gc.freeze()  # So would the collections at exit.
    sys.exit(exit_status)


def _resume_garbage_collection() -> None:
    gc.freeze()
    gc.enable()
