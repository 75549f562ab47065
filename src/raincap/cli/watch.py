"""`raincap watch`."""

import json
from contextlib import closing
from enum import StrEnum
from itertools import islice
from typing import Annotated

import typer

import raincap
from raincap.cli import common
from raincap.errors import UsageError
from raincap.media.results import Result, one_line


class LiveFormat(StrEnum):
    JSONL = "jsonl"
    TEXT = "text"


def watch(
    # A list, because the parser would quote a second URL in its error, password and all.
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            envvar="RAINCAP_SOURCE",
            help="An rtsp(s):// or http(s):// URL, a webcam's number, or a folder that a camera writes into.",
        ),
    ],
    every: Annotated[float, typer.Option(metavar="SECONDS", help="Look at the newest frame this often.")] = 1.0,
    combine: Annotated[bool, typer.Option(help="On a still camera, remove streaks with neighbouring frames.")] = True,
    format: Annotated[LiveFormat, typer.Option(help="One line for each caption.")] = LiveFormat.JSONL,
    count: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many captions.")] = None,
    retries: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Give up after N failed reconnections; by default, never.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Accept any TLS certificate, such as a camera's self-signed one.")
    ] = False,
    model: common.Model = "default",
    method: common.MethodOption = common.Method.MATCHED,
    speed: common.SpeedOption = common.DEFAULT_SPEED,
    prompt: common.Prompt = None,
    detail: common.Detail = False,
    device: common.Device = "auto",
) -> None:
    """Follow a camera, and caption it whenever the scene changes."""
    from raincap.video import watching
    from raincap.video.sampling import check_interval

    if len(sources) > 1:
        raise UsageError(f"watch follows one source, not {len(sources)}; run it once for each camera")
    check_interval(every)
    watching.find_source(sources[0])  # A mistyped source never waits for a model.
    captions = watching.watch(
        raincap.load(model, device=device, speed=speed.value),
        sources[0],
        every=every,
        combine=combine,
        method=method.value,
        prompt=prompt,
        detail=detail,
        retries=retries,
        verify=not insecure,
    )
    try:
        with closing(captions):
            for live in islice(captions, count):
                time = live.time.isoformat(timespec="milliseconds")
                row = {"time": time, "source": live.source, **Result.of(live.caption).fields()}
                line = json.dumps(row) if format == LiveFormat.JSONL else f"{time}\t{one_line(live.text)}"
                print(line, file=common.stdout(), flush=True)
    except KeyboardInterrupt:
        raise typer.Exit(common.INTERRUPTED) from None
