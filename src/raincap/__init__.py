"""Says what is in a photo or video taken in bad weather.

import raincap
print(raincap.load().caption("storm.jpg").text)
"""

import importlib
from typing import TYPE_CHECKING, Any

from raincap import errors
from raincap.errors import DataError, ImageError, ModelError, RaincapError, TrainingError, UsageError

if TYPE_CHECKING:
    from raincap.captioner import Caption, Captioner, load
    from raincap.derainer import Derainer, Restoration, load_restorer
    from raincap.weather.api import add_rain

__version__ = "0.2.0"

__all__ = [
    "Caption",
    "Captioner",
    "DataError",
    "Derainer",
    "ImageError",
    "ModelError",
    "RaincapError",
    "Restoration",
    "TrainingError",
    "UsageError",
    "add_rain",
    "load",
    "load_restorer",
]

# Imported on first use, so that `raincap --help` is instant.
_MODULES = {
    **dict.fromkeys(["Caption", "Captioner", "load"], "captioner"),
    **dict.fromkeys(["Derainer", "Restoration", "load_restorer"], "derainer"),
    "add_rain": "weather.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'raincap' has no attribute '{name}'")
    if name == "add_rain":
        errors.import_extra("cv2", "rain", "Adding rain")
    return getattr(importlib.import_module(f"raincap.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
