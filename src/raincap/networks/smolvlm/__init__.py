"""SmolVLM, run from its weight files directly. transformers is the tests' reference, and is not imported."""

from raincap.networks.smolvlm.backbone import SmolVLM

__all__ = ["SmolVLM"]
