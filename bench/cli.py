"""The `triton-pool` command."""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn
from unittest import mock

from triton_pool.bench.common.messages import UsageError, escape_text, log_message
from triton_pool.compat.torch_internals import is_allocation_error
from triton_pool.runtime import backend


class Subcommand(NamedTuple):
    module: str  # Relative to this package. It defines `add_arguments(parser)` and `run(args) -> int`.
    summary: str


COMMANDS = {
    "bench": Subcommand("commands.benchmark", "check the kernels, then time them against other pooling"),
    "check": Subcommand("commands.check", "compare every kernel with the reference on this machine"),
    "visit": Subcommand("commands.visit", "run the GPU benchmarks, tests and sanitizers within a time limit"),
    "tune": Subcommand("commands.tune", "find the fastest tiles on this GPU, and store them for later runs"),
    "codegen": Subcommand("commands.codegen", "compile the kernels without a GPU and analyze their code"),
    "sizes": Subcommand("commands.new_sizes", "measure the compile and planning cost of new input sizes"),
    "train": Subcommand("experiments.train_command", "rerun the papers' experiments, or train on your data"),
    "show": Subcommand("experiments.show_command", "draw an image and the output of each pooling"),
    "figure": Subcommand("experiments.figure_command", "draw one of the wavelet paper's figures"),
}
_EXPERIMENTS_EXTRA_MODULES = ("torchvision", "PIL", "tifffile", "imagecodecs")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {escape_text(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, which defaults to `sys.argv[1:]`, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale cannot encode × or µ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run_subcommand(_parse_arguments(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except ModuleNotFoundError as error:
        if error.name not in _EXPERIMENTS_EXTRA_MODULES:
            raise
        message = f"{error.name} is missing; install the extra with: pip install '.[experiments]'"
    except UsageError as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if not is_allocation_error(error):
            raise
        message = f"out of memory; pass a smaller --shape, --size or --batch-size. {error}"
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python flushes stdout again on exit, so redirect it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    log_message(f"triton-pool: error: {message}")
    return 2


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="triton-pool", description="Wavelet and determinant pooling.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, subcommand in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=subcommand.summary, description=subcommand.summary)
        if argv and argv[0] == name:  # The other subcommands may need packages that are not installed.
            module = importlib.import_module(f"triton_pool.bench.{subcommand.module}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser.parse_args(argv)


def _run_subcommand(args: argparse.Namespace) -> int:
    if COMMANDS[args.command].module.startswith("experiments."):
        return args.run(args)
    with _ignore_backend_variable():
        return args.run(args)


@contextlib.contextmanager
def _ignore_backend_variable() -> Iterator[None]:
    """A command that checks or times the kernels must not run the reference instead, nor must its workers."""
    with mock.patch.dict(os.environ, {backend.BACKEND_VARIABLE: "auto"}), backend.use_backend("auto"):
        yield
