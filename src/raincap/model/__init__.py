"""What every engine shares: the model folder, prompts, decoding, the weather reading and confidence."""

from pathlib import Path

MANIFEST = "raincap.json"
PACKAGED = Path(__file__).parent.parent / "weights"  # the models that come with raincap
