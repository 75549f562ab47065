"""The `raincap` command. Its modules import torch only once a command runs, so `--help` is instant."""

import logging
import sys

import typer

from raincap.cli import adapt, caption, derain, evaluate, export, reproduce, score, serve, synth, train, watch
from raincap.errors import RaincapError, UsageError

app = typer.Typer(
    help="Say what is in a photo taken in heavy rain.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(caption.caption)
app.command()(watch.watch)
app.command()(serve.serve)
app.command()(derain.derain)
app.command()(synth.synth)
app.command()(score.score)
app.command()(evaluate.evaluate)
app.command()(adapt.adapt)
app.command()(export.export)
app.command()(train.train)
app.command()(reproduce.reproduce)


@app.callback()
def _start() -> None:
    logging.basicConfig(format="raincap: %(message)s")


def main() -> None:
    """Exit 0 when all is done, 1 when some input failed, 2 on wrong usage."""
    try:
        app(prog_name="raincap")
    except (RaincapError, OSError) as error:
        print(f"raincap: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
