"""`raincap derain`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import raincap
from raincap.cli import common
from raincap.errors import ImageError, UsageError, enough_memory, report
from raincap.media.paths import LAYER_TAGS, find_images, output_names, own_suffix

Format = Literal["png", "jpeg", "same"]
_SUFFIXES = {"png": ".png", "jpeg": ".jpg"}


def derain(
    paths: common.Paths,
    output: Annotated[Path, typer.Option(metavar="DIR", help="Folder that gets a restored copy of each photo.")],
    layers: Annotated[
        bool,
        typer.Option("--layers", help="Also write the light, transmission and streaks as .A, .T and .S.png."),
    ] = False,
    overwrite: common.Overwrite = False,
    model: common.Model = "default",
    device: common.Device = "auto",
    strength: Annotated[float, typer.Option(help="From 0, the photo as it is, to 1, all the rain out.")] = 1.0,
    format: Annotated[Format, typer.Option("--format", help="same keeps each photo's own format.")] = "png",
    location: Annotated[bool, typer.Option(help="Keep the position, and all metadata that could hold one.")] = True,
    engine: common.EngineOption = "auto",
) -> None:
    """Write photos with the rain taken out, each at its own size and with its EXIF, XMP and colour profile."""
    from raincap.media.copies import Original
    from raincap.media.images import save_png

    if not 0 <= strength <= 1:
        raise UsageError(f"--strength takes a number from 0 to 1, not {strength:g}")
    photos = find_images(paths, skip=output)
    layer_endings = [f"{tag}.png" for tag in LAYER_TAGS if layers]
    targets = {
        photo: [output / (stem + ending) for ending in (_SUFFIXES.get(format) or own_suffix(photo), *layer_endings)]
        for photo, stem in output_names(photos).items()
    }
    common.check_outputs((path for group in targets.values() for path in group), photos, overwrite=overwrite)
    common.exit_if_none_readable(photos)

    derainer = raincap.load_restorer(model, device=device, engine=engine)

    def restore(photo: Path, target: Path, *layer_files: Path) -> None:
        original = Original.read(photo)
        restored = derainer.derain(original.srgb, layers=layers, strength=strength)
        for loss in original.save_copy(restored.image, target, location=location):
            report(f"{photo}: {loss}, and is left out of {target.name}")
        for layer, file in zip((restored.light, restored.transmission, restored.streaks), layer_files, strict=False):
            assert layer is not None
            save_png(layer, file)
        if target.stem != photo.stem:
            report(f"{photo} is written as {target.name} to keep the outputs apart")

    failed = 0
    with common.progress("Restoring", len(photos)) as advance:
        for photo in photos:
            try:
                with enough_memory(photo, "restore it"):
                    restore(photo, *targets[photo])
            except ImageError as error:
                report(error)
                failed += 1
            advance()
    common.exit_if_failed(failed, len(photos))
