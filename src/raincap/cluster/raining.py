"""Raining on Ray: workers read the photos and write the images, and the caller keeps the journal."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from raincap.cluster.pool import Pool, Work, error_for
from raincap.cluster.session import connected
from raincap.datasets.rainy_format import Made, Settings
from raincap.datasets.rainy_set import Orders, Outcomes, SynthJob, make_photo
from raincap.errors import ImageError
from raincap.weather.depth_sources import open_depth

_BATCH = 16  # photos, at most


def rain_on_ray(job: SynthJob, device: str, address: str, workers: int | None) -> Iterator[ImageError | None]:
    """Like `job.run`. Nothing is written or deleted unless Ray is there and has room."""
    with connected(address, workers) as ray:
        pool = Pool.plan(ray, workers, device, usual_cores=1)
        yield from job.run_with(partial(_share_out, pool, job.settings, device))


def _share_out(pool: Pool, settings: Settings, device: str, orders: Orders) -> Outcomes:
    jobs = [
        (str(photo.absolute()), {part: str(file.absolute()) for part, file in files.items()})
        for photo, files in orders.values()
    ]
    replies = pool.map(partial(_prepare, settings, device), jobs, max(1, min(_BATCH, len(jobs) // pool.workers)))
    for (key, (photo, _)), reply in zip(orders.items(), replies, strict=True):
        yield key, error_for(photo, reply) if isinstance(reply, str) else Made.model_validate(reply)


def _prepare(settings: Settings, device: str) -> Work:
    depth = open_depth(settings.depth, bright_is_near=settings.bright_is_near, device=device)

    def make(photo: str, files: dict[str, str]) -> dict[str, Any] | str:
        made = make_photo(Path(photo), {part: Path(files[part]) for part in files}, settings, depth)
        return str(made) if isinstance(made, ImageError) else made.model_dump()

    return lambda batch: [make(*job) for job in batch]
