"""`longrein serve`."""

from typing import Any

import click

from longrein._cli.convert import import_flags
from longrein._cli.options import address_option


@click.command()
@click.argument("sources", metavar="[NAME=]SOURCE...", nargs=-1, required=True)
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free port.")
@click.option("--replicas", type=click.IntRange(1, 256), default=1, show_default=True, help="Processes that answer.")
@click.option("--watch", is_flag=True, help="Follow each file or run, and swap in every new version.")
@click.option("--no-auth", is_flag=True, help="Allow a host other than loopback without LONGREIN_TOKEN.")
@address_option
@import_flags
def serve(sources: tuple[str, ...], **options: Any) -> None:
    """Serve policies over HTTP and WebSocket.

    SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint. A lone SOURCE without a NAME is
    called 'default'. With LONGREIN_TOKEN set, callers must send it as a bearer token.
    """
    from longrein._serve import serve_until_stopped

    serve_until_stopped(sources, **options)
