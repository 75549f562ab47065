"""Captioning on Ray: each worker loads the model once, and reads its photos itself."""

from collections.abc import Generator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from raincap.cluster.pool import Pool, Work, error_for
from raincap.cluster.session import connected
from raincap.errors import ImageError
from raincap.model.choices import CPU_BATCH, GPU_BATCH
from raincap.model.result import Caption
from raincap.outputs.caption_job import CaptionJob
from raincap.outputs.rows import rounded

_CORES = 4  # for each worker, unless told how many workers


def caption_on_ray(
    job: CaptionJob, photos: Sequence[Path], address: str, workers: int | None
) -> Generator[Caption | ImageError, None, None]:
    if not job.is_packaged:
        job = replace(job, model=str(Path(job.model).absolute()))
    with connected(address, workers) as ray:
        pool = Pool.plan(ray, workers, job.device, usual_cores=_CORES)
        size = job.batch_size or (GPU_BATCH if pool.gpus else CPU_BATCH)  # The batches that one process would make.
        replies = pool.map(partial(_prepare, job), [str(photo.absolute()) for photo in photos], size)
        for photo, reply in zip(photos, replies, strict=True):
            yield error_for(photo, reply) if isinstance(reply, str) else Caption(**reply)


def _prepare(job: CaptionJob) -> Work:
    captioner = job.load()
    return lambda paths: [
        str(result) if isinstance(result, ImageError) else asdict(rounded(result))
        for result in job.stream(captioner, [Path(path) for path in paths])
    ]
