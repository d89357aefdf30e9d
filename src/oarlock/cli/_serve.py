"""`oarlock serve`: its flags and its token. `serving.http` does the work."""

import os
from typing import Annotated

import typer

from oarlock.cli._flags import Command

app = typer.Typer()

_TOKEN_VARIABLE = "OARLOCK_TOKEN"


@app.command("serve", cls=Command)
def _serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An export, or a folder of exports named 1, 2 and so on, of which the highest "
            "is served.",
        ),
    ],
    name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The model's name in URLs, by default the name of its folder."
        ),
    ] = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="HOST",
            help="The address to listen on. Use 0.0.0.0 to let other machines connect.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65535,
            metavar="PORT",
            help="The port to listen on. Use 0 to take any free port.",
        ),
    ] = 8501,
    max_rows: Annotated[
        int, typer.Option(min=1, metavar="N", help="Refuse a request with more rows.")
    ] = 10_000,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, metavar="N", help="Refuse a request with a larger body.")
    ] = 2**23,
    max_queued_rows: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Refuse new requests while this many rows wait to be scored."
        ),
    ] = 20_000,
    read_timeout: Annotated[
        float,
        typer.Option(
            min=0.1,
            max=3600,
            metavar="SECONDS",
            help="Close a connection whose request takes longer than this to arrive.",
        ),
    ] = 30,
) -> None:
    """Serve an exported model over HTTP.

    The server speaks TensorFlow Serving's REST API and the Open Inference Protocol. If the
    environment variable OARLOCK_TOKEN is set, requests must send its value as a bearer token.
    """
    from oarlock.serving.http import Limits, serve

    if name is None:
        name = os.path.basename(os.path.abspath(model))
    if not name or "/" in name or not name.isprintable():
        raise ValueError(f"A route cannot have the name {name!r}. Choose another with --name.")
    # A secret that is read from a file often ends in a line break, which no header can have.
    token = os.environ[_TOKEN_VARIABLE].strip() if _TOKEN_VARIABLE in os.environ else None
    if token == "":
        raise ValueError(f"{_TOKEN_VARIABLE} is empty. Set it to a secret, or unset it.")
    limits = Limits(
        max_body_bytes=max_body_bytes,
        max_rows=max_rows,
        max_queued_rows=max_queued_rows,
        read_timeout_s=read_timeout,
    )
    serve(model, name, host, port, limits, token)
