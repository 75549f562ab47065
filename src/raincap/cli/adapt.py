"""`raincap adapt`."""

import math
import random
import time
from pathlib import Path
from typing import Annotated

import typer

from raincap.cli import common
from raincap.cli.train import Workers
from raincap.errors import DataError, UsageError, import_extra, report
from raincap.media.paths import find_images

_MINUTES = 30.0
_CHECKED_AT = 64  # pixels. Decoding the photos small saves the budget.


def adapt(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A SmolVLM, BLIP, GIT or VisionEncoderDecoder captioner, by Hugging Face name or folder; "
            "or a raincap model, such as default.",
        ),
    ],
    *,
    images: Annotated[Path, typer.Option(metavar="DIR", help="Clean photos. They need no captions.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to write.")],
    minutes: Annotated[
        float | None, typer.Option(help="The time for all but the download, report included.", show_default="30")
    ] = None,
    weather: Annotated[str, typer.Option(metavar="NAME", help="The preset to train and measure on.")] = "mixed",
    revision: Annotated[str | None, typer.Option(help="A branch, commit or refs/pr/N on Hugging Face.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Instead of --minutes, for a repeatable result.")] = None,
    held_out: Annotated[int, typer.Option(min=1, metavar="N", help="Measure on at most N photos.")] = 32,
    limit: Annotated[int, typer.Option(min=2, metavar="N", help="Use at most N clean photos, drawn at random.")] = 2000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the rain, and of the photos' order.")] = 0,
    workers: Workers = 0,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an unfinished run instead of resuming.")] = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Rain-proof a captioner from clean photos, and report before and after. Run it again to resume."""
    began = time.monotonic()
    from raincap.weather.presets import find_preset

    if minutes is not None and steps:
        raise UsageError("Give --minutes or --steps, not both.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes must be a number above 0, not {minutes:g}.")
    find_preset(weather)
    found = _sample(images, limit, seed)
    import_extra("accelerate", "train", "Adapting")
    from raincap.cli import training_run as run  # These import torch, so wrong usage is named first.
    from raincap.model.folder import MANIFEST, PACKAGED
    from raincap.research.adaptation import adapting
    from raincap.research.adaptation.before_after import FILES
    from raincap.research.training.checkpoint import checkpoint_file

    if output.resolve() in (Path(model).resolve(), (PACKAGED / model).resolve()):
        raise UsageError(f"{output} is the model to start from; choose another --output")
    files = [*(output / name for name in (MANIFEST, *FILES)), *output.glob("*.safetensors")]
    common.check_outputs(files, [], overwrite=overwrite or checkpoint_file(output, "adapt").exists())

    with run.locked_model(output):
        fetching = time.monotonic()
        start = adapting.open_model(model, revision)
        began += time.monotonic() - fetching
        photos = run.readable(found, at_least=_CHECKED_AT)
        if len(photos) < 2:
            raise DataError(f"{images}: at least two readable photos are needed, to learn from and to hold out.")
        task = adapting.Task(model, output, photos, weather, seed, held_out, minutes or _MINUTES, steps, began)
        with run.run_options(None, workers, restart=restart) as options:
            result = adapting.adapt(start, task, options, report)
    print(result.as_text(), end="")
    report(f"the model and this report are in {output}. Use it with --model {output}")
    common.exit_if_failed(len(found) - len(photos), len(found))


def _sample(folder: Path, limit: int, seed: int) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"--images {folder}: no such folder")
    photos = find_images([folder])
    random.Random(seed).shuffle(photos)
    if len(photos) > limit:
        report(f"using {limit} of the {len(photos)} photos in {folder}")
    return photos[:limit]
