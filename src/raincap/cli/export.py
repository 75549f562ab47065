"""`raincap export`."""

from pathlib import Path
from typing import Annotated

import typer

from raincap.cli import common
from raincap.errors import UsageError, report
from raincap.system.storage import FOLDER_LOCK, locked_folder


def export(
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the exported files.")],
    model: common.Model = "default",
    overwrite: common.Overwrite = False,
) -> None:
    """Write a model for other runtimes: restorer and encoder as ONNX, and a Hugging Face folder."""
    common.check_outputs([output / "export.json"], [], overwrite=True)
    with locked_folder(output):
        if not overwrite and any(entry.name != FOLDER_LOCK for entry in output.iterdir()):
            raise UsageError(f"{output} is not empty; pass --overwrite or choose another --output")

        from raincap.research.exporting.bundle import export_model

        for path in export_model(model, output, report):
            print(path)
