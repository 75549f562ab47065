"""The before and after report."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from raincap.errors import one_line
from raincap.research.evaluation.statistics import Estimate
from raincap.system.storage import write_atomically

FILES = ("adapt-report.json", "adapt-report.txt")
ARMS = ("plain", "before", "after")
_SHOWN = 5  # photos with their captions, in the text


class Photo(BaseModel):
    path: str
    weather: str
    distances: dict[str, float]  # Eq. 11 for each arm, to the clean photo's features
    captions: dict[str, str]  # of each arm, and under "clean" plain's of the clean photo


class Measures(BaseModel):
    saved: Literal["trained", "start"]  # "start" if training did not bring the features closer
    strength: float | None  # the best one, if the backbone has such a setting
    tried: dict[str, float]  # the trained weights' distance at each strength
    distance: dict[str, float]
    change: Estimate  # after − before
    agreement: dict[str, float]  # ROUGE-L against the clean photo's caption
    left_alone: dict[str, int]  # the clean photos that `matched` does not restore
    photos: list[Photo]


class Report(Measures):
    format_version: int = 1
    model: str
    input_size: int
    steps: int
    training_photos: int
    minutes: float  # in all
    budget_minutes: float | None
    # Only reports of 0.1.0, which could learn from rainy photos too, have anything in these.
    rainy_training_photos: int = 0
    rainy_photos: list[dict[str, Any]] = []

    def save(self, folder: Path) -> None:
        write_atomically(folder / FILES[0], self.model_dump_json(indent=2) + "\n")
        write_atomically(folder / FILES[1], self.as_text())

    def as_text(self) -> str:
        count = len(self.photos)
        lines = [
            f"{self.model}: {self.steps} steps on {self.training_photos} clean photos, "
            f"{self.minutes:.1f} minutes in all.",
            "",
            f"Held-out photos in rain: {count}, at {self.input_size} px",
            f"{'':8}{'feature distance':>18}{'caption agreement':>19}",
            *(f"{arm:8}{self.distance[arm]:18.4f}{self.agreement[arm]:19.3f}" for arm in ARMS),
            "",
            *self._verdict(),
            f"Clean photos left alone: {self.left_alone['before']} of {count} before, "
            f"{self.left_alone['after']} after.",
        ]
        for photo in self.photos[:_SHOWN]:
            lines += ["", one_line(f"{photo.path} ({photo.weather} weather)")]
            lines += [f"  {arm:8}{one_line(text)}" for arm, text in photo.captions.items()]
        return "\n".join(lines) + "\n"

    def _verdict(self) -> list[str]:
        change = self.change
        if self.saved == "start":
            lines = [
                f"Training did not help: its best distance was {min(self.tried.values()):.4f}. "
                "The folder holds the starting weights. Try more minutes or more photos."
            ]
        else:
            interval = f" (95% interval {change.low:+.4f} to {change.high:+.4f})" if len(self.photos) > 1 else ""
            strength = "" if self.strength is None else f", with the adapters at strength {self.strength:g}"
            lines = [f"The distance changed by {change.value:+.4f}{interval}{strength}."]
            if change.high >= 0 or len(self.photos) < 5:
                lines.append("On so few photos, a gain of this size may be chance.")
            if self.agreement["after"] < self.agreement["before"]:
                lines.append("The captions agree less with the clean photos' than they did before.")
        if self.distance["after"] > self.distance["plain"]:
            lines.append("Warning: on these photos the saved model is further from the clean features than plain is.")
        return lines
