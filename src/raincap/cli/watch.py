"""`raincap watch`."""

import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import fields
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import raincap
from raincap.cli import common
from raincap.cli.serve import AllowHost, ApiKey, Host, NoApiKey, Port
from raincap.errors import UsageError, import_extra
from raincap.server.options import Guards


class LiveFormat(StrEnum):
    JSONL = "jsonl"
    TEXT = "text"


def _option(panel: str) -> Callable[..., Any]:
    return lambda *names, **settings: typer.Option(*names, rich_help_panel=panel, **settings)


_looking, _rows, _alerts = _option("Looking"), _option("Rows"), _option("Alerts")


def watch(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...",
            help="An rtsp(s):// or http(s):// URL, a webcam's number, or a folder that a camera writes into. "
            "By default, RAINCAP_SOURCE.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Cameras and settings, in TOML.")
    ] = None,
    every: Annotated[float, _looking(metavar="SECONDS", help="Look for a change this often.")] = 1.0,
    refresh: Annotated[
        float, _looking(metavar="SECONDS", help="Caption this often with no change; 0 for never.")
    ] = 300.0,
    sensitivity: Annotated[float, _looking(metavar="0..1", help="Higher notices smaller changes.")] = 0.5,
    zones: Annotated[
        list[str] | None, _looking("--zone", metavar="L,T,R,B", help="Look only here, such as 0,0.5,1,1. Repeatable.")
    ] = None,
    ignore: Annotated[list[str] | None, _looking(metavar="L,T,R,B", help="Do not look here. Repeatable.")] = None,
    combine: Annotated[bool, _looking(help="On a still camera, remove streaks with neighbouring frames.")] = True,
    newest_only: Annotated[
        bool, _looking("--newest-only", help="In a folder, skip files rather than fall behind.")
    ] = False,
    backlog: Annotated[bool, _looking("--backlog", help="In a folder, caption all that is there already too.")] = False,
    retries: Annotated[
        int | None, _looking(min=0, metavar="N", help="Give up after N failed reconnections; by default, never.")
    ] = None,
    insecure: Annotated[
        bool, _looking("--insecure", help="Accept any TLS certificate from a camera, such as a self-signed one.")
    ] = False,
    questions: Annotated[
        list[str] | None, _rows("--question", metavar="TEXT", help="Answer this beside each caption. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, _rows(metavar="FILE", help="Append the rows here, and go on after a restart.")
    ] = None,
    format: Annotated[LiveFormat, _rows(help="One line for each row.")] = LiveFormat.JSONL,
    events: Annotated[
        bool | None,
        _rows(help="Write a row when a camera drops or returns. On with several sources, --config or --output."),
    ] = None,
    count: Annotated[int | None, _rows(min=1, metavar="N", help="Stop after this many captions.")] = None,
    when: Annotated[
        list[str] | None,
        _alerts(metavar="RULE", help="A tag such as flood or person, offline, or a yes-or-no question. Repeatable."),
    ] = None,
    cooldown: Annotated[float, _alerts(metavar="SECONDS", help="The least time between two alerts of a rule.")] = 60.0,
    repeat: Annotated[
        bool, _alerts("--repeat", help="Fire again after each cool-down while a rule stays true.")
    ] = False,
    save: Annotated[Path | None, _alerts(metavar="DIR", help="Save the frame of each alert here.")] = None,
    notify: Annotated[
        list[str] | None,
        _alerts(metavar="URL", envvar="RAINCAP_NOTIFY", help="Push alerts and pictures to an Apprise URL. Repeatable."),
    ] = None,
    webhook: Annotated[
        str | None, _alerts(metavar="URL", envvar="RAINCAP_WEBHOOK", help="Post each alert, or with no rule each row.")
    ] = None,
    mqtt: Annotated[
        str | None, _alerts(metavar="URL", envvar="RAINCAP_MQTT", help="Publish to this broker, for Home Assistant.")
    ] = None,
    check: Annotated[
        bool, _alerts("--check", help="Save a frame of each camera, print its scores, send a test alert, and stop.")
    ] = False,
    serve: Annotated[bool, typer.Option("--serve", help="Serve a page with the cameras and a timeline.")] = False,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    api_key: ApiKey = None,
    no_api_key: NoApiKey = False,
    allow_host: AllowHost = None,
    model: common.Model = "default",
    method: common.MethodOption = "matched",
    speed: common.SpeedOption = "balanced",
    prompt: common.Prompt = None,
    detail: common.Detail = False,
    device: common.Device = "auto",
    engine: common.EngineOption = "auto",
) -> None:
    """Follow cameras, caption each whenever its scene changes, and send alerts."""
    from raincap.cameras import checkup
    from raincap.cameras.config import Settings, gather
    from raincap.cameras.delivery import Delivery
    from raincap.cameras.loop import Watcher

    known = {each.name for each in fields(Settings)}
    flags = {name: value for name, value in _given(context).items() if name in known}
    flags |= {name: common.parse_zones(flags[name]) for name in ("zones", "ignore") if name in flags}
    settings = gather(sources or _sources_in(os.environ.get("RAINCAP_SOURCE", "")), flags, config)
    if events is None:  # A script that reads one camera from a pipe may count on a caption in every row.
        events = bool(len(settings.cameras) > 1 or config or output)
    load = partial(raincap.load, settings.model, device=settings.device, speed=settings.speed, engine=settings.engine)
    if check:
        raise typer.Exit(0 if checkup.check(settings, load(), _show) else 1)
    if serve:
        guards = Guards(host, api_key, no_api_key, allowed_hosts=tuple(allow_host or ()), queue=8, max_body=8_000_000)
        for module in ("fastapi", "prometheus_client", "tomlkit", "uvicorn"):
            import_extra(module, "serve", "The page")
        from raincap.server.live import serving_page
    elif _given(context).keys() & {"port", "host", "no_api_key", "allow_host"}:
        raise UsageError("--port, --host, --no-api-key and --allow-host are for the page. Add --serve")
    try:
        with (
            _on_terminate(lambda: sys.exit(0)),
            closing(Delivery(settings, _show, events=events, trial=bool(count))) as delivery,
            closing(Watcher(settings.cameras, delivery.recall)) as watcher,
            serving_page(watcher, settings, config, guards, port) if serve else nullcontext() as history,
        ):
            captioner = load()
            with _on_terminate(watcher.stop):
                for report in watcher.reports(captioner, count):
                    delivery.publish(report)
                    if history:
                        history.add(report)
    except KeyboardInterrupt:
        raise typer.Exit(common.INTERRUPTED) from None
    if watcher.failures:
        raise typer.Exit(1)


def _sources_in(variable: str) -> list[str]:
    """Spaces part several sources, but a password or a folder's name may hold them too."""
    pieces = re.split(r"\s+(?=(?:rtsp|http)s?://)", variable.strip(), flags=re.IGNORECASE)
    whole = [piece for piece in pieces if re.search("[:@?=]", piece) or os.path.isdir(piece)]  # noqa: PTH112
    return [source for piece in pieces for source in ([piece] if piece in whole else piece.split())]


def _given(context: typer.Context) -> dict[str, Any]:
    """The flags that were set, which alone override the file."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }


def _show(line: str) -> None:
    print(line, flush=True)


@contextmanager
def _on_terminate(action: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # No other gets signals.
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
