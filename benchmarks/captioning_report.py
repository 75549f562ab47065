"""captioning.py's results as Markdown."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from captioning_contenders import STAGES, Job, Result


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *notes: str) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    print(f"### {title}", "\n".join(lines), *notes, sep="\n\n", end="\n\n", flush=True)


def heading(job: Job, weather: str) -> None:
    cpus = Path("/proc/cpuinfo")
    name = cpus.read_text().partition("model name")[2].partition("\n")[0].strip("\t :") if cpus.exists() else ""
    versions = ", ".join(
        f"{package} {version(package)}" for package in ("raincap", "onnxruntime", "torch", "transformers")
    )
    print(f"Photos: {len(job.photos)}. Weather: {weather}. CPU: {name or platform.machine()}. Threads: {job.threads}.")
    print(f"Model: {job.model}. Versions: {versions}.\n", flush=True)


def comparison(results: dict[str, Result], references: Sequence[Sequence[str]]) -> None:
    from raincap.research.evaluation.metrics import Scorer

    def cell(value: float, baseline: float | None) -> str:
        return f"{value:.2f}" + (f" ({value / baseline:.2f}×)" if baseline else "")

    scores = {
        name: Scorer(references).score(result.captions)
        for name, result in results.items()
        if len(result.captions) == len(references)  # Scores on different photos cannot be compared.
    }
    if not results:
        return
    (first, base), rows = next(iter(results.items())), []
    for name, result in results.items():
        keys = ("folder", "delay", "startup", "memory")
        cells = [cell(getattr(result, key), getattr(base, key)) for key in keys]
        cells.insert(1, cell(1 / result.folder, 1 / base.folder))
        if name in scores and (cider := scores[name].values["CIDEr"]) is not None:
            interval = "{:.2f} to {:.2f}".format(*scores[name].intervals["CIDEr"])
            cells += [cell(cider, scores[first].values["CIDEr"] if first in scores else None), interval]
        else:
            cells += ["–", "–"]
        rows.append([name, len(result.captions), *cells])
    header = ["", "Photos", "Folder, s a photo", "Photos a second", "One photo, s", "Start to first caption, s"]
    header += ["Peak memory, GB", "CIDEr", "Its 95% interval"]
    table("Contenders", header, rows, f"In brackets: the ratio to {first}.")


def stages(results: dict[str, Result]) -> None:
    names = list(STAGES.values())
    rows = [
        [name, *(f"{each.stages.get(stage, 0):.2f}" for stage in names)]
        for name, each in results.items()
        if each.stages
    ]
    table("Each stage, in seconds a photo", ["", *names], rows, "Photos overlap, so these may add up to more.")


def sizes(speed: str, photos: Sequence[Path], readings: Sequence[tuple[float, float]]) -> None:
    rows = [
        [
            photo.stem,
            *(f"{value:.2f}" for value in (photo.stat().st_size / 1e6, seconds, seconds / readings[0][0], memory)),
        ]
        for photo, (seconds, memory) in zip(photos, readings, strict=True)
    ]
    table(f"A large JPEG, raincap {speed}", ["Pixels", "MB", "Seconds", "Ratio", "Peak memory, GB"], rows)


def growth(speed: str, readings: Sequence[tuple[int, float, float]]) -> None:
    rows = [[count, f"{seconds:.1f}", f"{seconds / count:.3f}", f"{memory:.3f}"] for count, seconds, memory in readings]
    table(f"Many photos, raincap {speed}", ["Photos", "Seconds", "s a photo", "Peak memory, GB"], rows)
