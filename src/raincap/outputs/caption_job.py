"""What a run of `raincap caption` asks of the model, in a form that can be recorded or sent to a worker."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import raincap
from raincap.errors import ImageError
from raincap.model import MANIFEST, PACKAGED, names_packaged
from raincap.model.result import Caption

if TYPE_CHECKING:  # `--help` need not load an engine.
    from raincap.captioner import Captioner


@dataclass(frozen=True)
class CaptionJob:
    model: str
    device: str
    speed: str
    method: str
    prompt: str | None
    detail: bool
    batch_size: int | None
    engine: str = "auto"

    def __post_init__(self) -> None:
        from raincap.model.request import Request  # It needs NumPy, which `--help` need not wait for.

        Request(self.prompt, self.detail)  # Refuses a bad prompt before the model loads.

    @property
    def is_packaged(self) -> bool:
        return names_packaged(self.model, PACKAGED)

    def settings(self) -> dict[str, object]:
        """What all the rows of one file must share. A model is known by its manifest, wherever it is kept."""
        manifest = (PACKAGED / self.model if self.is_packaged else Path(self.model)) / MANIFEST
        model = hashlib.sha256(manifest.read_bytes()).hexdigest()[:12] if manifest.is_file() else self.model
        asked = {name: getattr(self, name) for name in ("method", "speed", "prompt", "detail")}
        return {"model": model, "model_name": self.model if self.is_packaged else None, **asked}

    def load(self) -> "Captioner":
        return raincap.load(self.model, device=self.device, speed=self.speed, engine=self.engine)

    def stream(self, captioner: "Captioner", photos: Iterable[Path]) -> Iterable[Caption | ImageError]:
        return captioner.stream(
            photos, method=self.method, batch_size=self.batch_size, prompt=self.prompt, detail=self.detail
        )
