"""`oarlock serve`."""

import os
from typing import Annotated

import typer

from oarlock.cli._flags import Command

app = typer.Typer()

_TOKEN_VARIABLE = "OARLOCK_TOKEN"


@app.command("serve", cls=Command)
def _serve(
    model: Annotated[str, typer.Argument(help="An export, or a folder of them named 1, 2, ...")],
    name: Annotated[
        str | None, typer.Option(help="The model's name in the routes. [default: its folder's]")
    ] = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8501,
    max_rows: Annotated[int, typer.Option(min=1, help="In one request.")] = 10_000,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="In one request.")] = 2**23,
    max_queued_rows: Annotated[
        int, typer.Option(min=1, help="Refuse requests while this many rows wait.")
    ] = 20_000,
    read_timeout: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds in which a request must arrive.")
    ] = 30,
) -> None:
    """Answer TensorFlow Serving's and the Open Inference Protocol's requests over HTTP.

    If the variable OARLOCK_TOKEN is set, requests must have it as a bearer token.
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
