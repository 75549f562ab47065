"""`raincap derain`."""

from pathlib import Path
from typing import Annotated

import typer

import raincap
from raincap.cli import common
from raincap.errors import ImageError
from raincap.media.files import LAYER_TAGS, find_images, output_names
from raincap.media.results import report


def derain(
    paths: common.Paths,
    output: Annotated[Path, typer.Option(metavar="DIR", help="Folder that gets a <stem>.png for each photo.")],
    layers: Annotated[
        bool,
        typer.Option("--layers", help="Also write the light, transmission and streaks as .A, .T and .S.png."),
    ] = False,
    overwrite: common.Overwrite = False,
    model: common.Model = "default",
    device: common.Device = "auto",
) -> None:
    """Write photos with the rain taken out, each at its own size."""
    from raincap.media.images import save_png

    photos = find_images(paths, skip=output)
    tags = ("", *LAYER_TAGS) if layers else ("",)
    targets = {photo: [output / f"{stem}{tag}.png" for tag in tags] for photo, stem in output_names(photos).items()}
    common.check_outputs((path for group in targets.values() for path in group), photos, overwrite=overwrite)
    errors = common.errors_if_none_readable(photos)
    for problem in errors:
        report(problem)
    common.exit_if_failed(len(errors), len(photos))

    derainer = raincap.load_restorer(model, device=device)
    failed = 0
    with common.progress("Restoring", len(photos)) as advance:
        for photo in photos:
            try:
                restored = derainer.derain(photo, layers=layers)
            except ImageError as error:
                report(error)
                failed += 1
            else:
                images = (restored.light, restored.transmission, restored.streaks) if layers else ()
                for image, target in zip((restored.image, *images), targets[photo], strict=True):
                    assert image is not None
                    save_png(image, target)
                if targets[photo][0].stem != photo.stem:
                    report(f"{photo} is written as {targets[photo][0].name} to keep the outputs apart")
            advance()
    common.exit_if_failed(failed, len(photos))
