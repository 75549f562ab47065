"""Following people, vehicles and animals from look to look, and telling a visit from what was there all along."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Visit:
    """As a row shows it. The times are spelled like the row's own."""

    id: str
    kind: str  # person, vehicle or animal
    name: str  # the detector's, such as car
    zone: str | None  # None if the zone has no name, or the camera has none
    box: list[float]  # in the frame of its row
    began: str
    ended: str | None = None
