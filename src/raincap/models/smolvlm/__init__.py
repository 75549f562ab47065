"""SmolVLM, run from its weight files directly. transformers is the tests' reference, and is not imported."""

from raincap.models.sentences import tidy
from raincap.models.smolvlm.backbone import SmolVLM

__all__ = ["SmolVLM", "tidy"]
