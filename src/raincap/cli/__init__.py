"""The `raincap` command. Its modules import torch only once a command runs, so `--help` is instant."""

import io
import logging
import os
import pkgutil
import sys
from typing import Annotated

import typer

from raincap import __version__
from raincap.cli.arguments import without_passwords
from raincap.errors import RaincapError, UsageError, is_out_of_memory, missing_extra
from raincap.system.cores import limit_numpy
from raincap.system.storage import NO_ROOM

# In the order of `--help`. Each is the function of its name, in the module of its name.
COMMANDS = "caption watch serve derain synth score evaluate adapt export train reproduce".split()  # noqa: SIM905
# The large modules that the plain install leaves out, and the extra that has each.
_EXTRA_OF_MODULE = {"cv2": "rain", "torch": "torch", "transformers": "torch"}
# These commands need more than the module that they miss first.
_EXTRA_OF_COMMAND = {"evaluate": "torch", "export": "export", "adapt": "train", "train": "train", "reproduce": "train"}

app = typer.Typer(
    help="Say what is in a photo or video taken in bad weather.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    app.command()(pkgutil.resolve_name(f"raincap.cli.{name}:{name}"))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"raincap {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    logging.basicConfig(format="raincap: %(message)s")
    limit_numpy()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)


def main() -> None:
    """Exit 0 when all is done, 1 when some input failed, 2 on wrong usage."""
    try:
        _run()
    except Exception as error:
        if not (isinstance(error, RaincapError | OSError) or is_out_of_memory(error)):
            raise
        print(f"raincap: {_explain(error)}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and print the error a second time.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _run() -> None:
    sys.argv[1:] = without_passwords(sys.argv[1:], app)
    try:
        app(prog_name="raincap")
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_OF_MODULE:
            raise
        raise missing_extra(_EXTRA_OF_COMMAND.get(sys.argv[1], _EXTRA_OF_MODULE[error.name]), "this") from error


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "not enough memory; close other programs, or use a smaller batch or fewer workers"
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return f"cannot write {error.filename or 'the output'}: {error.strerror}"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
