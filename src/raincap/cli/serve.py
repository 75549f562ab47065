"""`raincap serve`."""

from typing import Annotated

import typer

import raincap
from raincap.cli import common
from raincap.errors import import_extra, report
from raincap.server.options import Settings

Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 lets other machines in, and needs a key.")
]
ApiKey = Annotated[
    str | None, typer.Option(metavar="KEY", envvar="RAINCAP_API_KEY", help="Require this as a bearer token.")
]
AllowHost = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Answer to this name too, behind a proxy. Repeatable.")
]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free port.")]
NoApiKey = Annotated[bool, typer.Option("--no-api-key", help="Let in anyone who can reach --host.")]


def serve(
    port: Port = 8000,
    host: Host = "127.0.0.1",
    api_key: ApiKey = None,
    no_api_key: NoApiKey = False,
    cors: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let this site's pages call the server. Repeatable.")
    ] = None,
    allow_host: AllowHost = None,
    queue: Annotated[int, typer.Option(min=1, metavar="N", help="Requests held at once; more get 503.")] = 64,
    max_body: Annotated[int, typer.Option(min=1, metavar="MB", help="Larger requests get 413.")] = 32,
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Most photos captioned together.")] = 16,
    model: common.Model = "default",
    method: common.MethodOption = "matched",
    speed: common.SpeedOption = "balanced",
    device: common.Device = "auto",
    engine: common.EngineOption = "auto",
) -> None:
    """Serve a web page, an upload API and an OpenAI-compatible API."""
    settings = Settings(
        host=host,
        api_key=api_key,
        no_api_key=no_api_key,
        cors=tuple(cors or ()),
        allowed_hosts=tuple(allow_host or ()),
        queue=queue,
        max_body=max_body * 1_000_000,
        batch_size=batch_size,
        method=method,
    )
    for module in ("fastapi", "prometheus_client", "python_multipart", "uvicorn"):
        import_extra(module, "serve", "The server")
    from raincap.server.app import Server
    from raincap.server.listening import bind

    with bind(settings, port) as listener:  # First, so that a port in use never waits for a model.
        report("loading the model")
        captioner = raincap.load(model, device=device, speed=speed, engine=engine)
        restores = captioner.folder.has("restorer")
        derainer = raincap.load_restorer(model, device=device, engine=engine) if restores else None
        Server(captioner, derainer, settings, listener).serve_until_stopped()
