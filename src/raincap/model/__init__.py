"""What every engine shares: the model folder, prompts, decoding, the weather reading and confidence."""

import os
from pathlib import Path

MANIFEST = "raincap.json"
PACKAGED = Path(__file__).parent.parent / "weights"  # the models that come with raincap


def hides_packaged(model: str | Path) -> bool:
    """A user's model folder comes before a packaged model of its name. Not so "default", which no one need type."""
    return model != "default" and os.path.isfile(Path(model, MANIFEST))  # noqa: PTH113  It never raises.
