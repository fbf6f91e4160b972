"""The `nbnorm` command."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress

from .. import __version__
from ..kernels.cpu.threads.pool import thread_count
from ..kernels.errors import BackendError
from . import info, warm
from .check import command as check_command
from .fuzz import command as fuzz_command
from .terminal import INTERRUPTED, CheckedStream, UsageError, checked_streams


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a wrong result, or 2 if the command could not be carried out."""
    try:
        with checked_streams():
            return _run(arguments)
    except (UsageError, BackendError, MemoryError, OSError) as error:
        if sys.stderr is not None:
            with suppress(UsageError):
                CheckedStream(sys.stderr, "standard error").write(f"nbnorm: {error}\n")
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(arguments: Sequence[str] | None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help()
        return 0
    _check_environment()
    return int(options.run(options))


def _parser() -> argparse.ArgumentParser:
    description = "Batch, group and instance norm in numba.cuda."
    parser = argparse.ArgumentParser(prog="nbnorm", description=description)
    parser.add_argument("--version", action="version", version=f"nbnorm {__version__}")
    commands = parser.add_subparsers(title="commands")
    modules = {"check": check_command, "fuzz": fuzz_command, "info": info, "warm": warm}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _check_environment() -> None:
    try:
        thread_count()
    except ValueError as error:
        raise UsageError(error) from error
