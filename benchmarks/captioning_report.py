"""captioning.py's results as Markdown."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from captioning_contenders import Job, Result

BASELINE = "stock, one tile"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *notes: str) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)]
    print(f"### {title}", "\n".join(lines), *notes, sep="\n\n", end="\n\n", flush=True)


def heading(job: Job, weather: str) -> None:
    cpus = Path("/proc/cpuinfo")
    name = cpus.read_text().partition("model name")[2].partition("\n")[0].strip("\t :") if cpus.exists() else ""
    versions = ", ".join(f"{package} {version(package)}" for package in ("raincap", "torch", "transformers"))
    print(f"Photos: {len(job.photos)}. Weather: {weather}. CPU: {name or platform.machine()}. Threads: {job.threads}.")
    print(f"Model: {job.model}. Versions: {versions}.\n", flush=True)


def comparison(results: dict[str, Result], references: Sequence[Sequence[str]], notes: Sequence[str]) -> None:
    from raincap.research.evaluation.metrics import Scorer

    def cell(value: float, baseline: float | None) -> str:
        return f"{value:.2f}" + (f" ({value / baseline:.2f}×)" if baseline else "")

    scores = {
        name: Scorer(references).score(result.captions)
        for name, result in results.items()
        if len(result.captions) == len(references)  # Scores on different photos cannot be compared.
    }
    notes = [*(f"{name}: {result.note}" for name, result in results.items() if result.note), *notes]
    base, rows = results.get(BASELINE), []
    for name, result in results.items():
        keys = ("folder", "delay", "startup", "memory")
        cells = [cell(getattr(result, key), base and getattr(base, key)) for key in keys]
        cells.insert(1, cell(1 / result.folder, base and 1 / base.folder))
        if name in scores and (cider := scores[name].values["CIDEr"]) is not None:
            interval = "{:.2f} to {:.2f}".format(*scores[name].intervals["CIDEr"])
            cells += [cell(cider, base and scores[BASELINE].values["CIDEr"]), interval]
        else:
            cells += ["–", "–"]
        rows.append([name, len(result.captions), *cells])
    header = ["", "Photos", "Folder, s a photo", "Photos a second", "One photo, s", "Start to first caption, s"]
    if rows:
        ratios = [f"In brackets: the ratio to {BASELINE}."] if base else []
        table("Contenders", [*header, "Peak memory, GB", "CIDEr", "Its 95% interval"], rows, *ratios, *notes)
    elif notes:
        print(*notes, sep="\n\n", end="\n\n")


def stages(results: dict[str, Result]) -> None:
    if peak := max((result.matrix_speed for result in results.values()), default=0):
        rows = [
            [name, stage, f"{seconds:.3f}"]
            + ([f"{operations / 1e9:.1f}", f"{operations / seconds / peak:.0%}"] if operations else ["–", "–"])
            for name, result in results.items()
            for stage, (seconds, operations) in result.stages.items()
        ]
        note = (
            f"The machine multiplies float32 matrices at {peak / 1e9:.0f} GFLOP/s. A stage in int8 can pass 100%. "
            "Reading overlaps the restorer, and the restorer's time includes resizing."
        )
        table("Stages, in the folder", ["", "Stage", "s a photo", "GFLOP a photo", "Share of matrix speed"], rows, note)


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
