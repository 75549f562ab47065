"""What every engine shares: the model folder, prompts, decoding, the weather reading and confidence."""

import os
from pathlib import Path

MANIFEST = "raincap.json"
PACKAGED = Path(__file__).parent.parent / "weights"  # the models that come with raincap


def models_in(folder: Path) -> list[str]:
    return sorted(manifest.parent.name for manifest in folder.glob(f"*/{MANIFEST}"))


def names_packaged(model: str | Path, packaged: Path) -> bool:
    """A user's model folder comes before a packaged model of its name. Not so "default", which no one need type."""
    own = model != "default" and os.path.isfile(Path(model, MANIFEST))  # noqa: PTH113  It never raises.
    return not own and model in models_in(packaged)
