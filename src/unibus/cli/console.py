"""`unibus console`: the web console, behind a token."""

import contextlib
import ipaddress
import os
import re
import secrets
import webbrowser
from collections.abc import AsyncIterator

from unibus._engine.process import run_until_signalled
from unibus._util.text import unquoted
from unibus._util.validators import seconds
from unibus.cli.application import Target
from unibus.cli.options import flag, option
from unibus.cli.output import CommandError, err, log_like_a_service, out

TOKEN_VARIABLE = "UNIBUS_CONSOLE_TOKEN"


def console(
    target: Target,
    port: int = option("P", "The port. 0 takes a free one.", 8642, min=0, max=65535),
    host: str = option("ADDRESS", "Listen on this.", "127.0.0.1"),
    allow_host: list[str] | None = option("NAME", "Answer to this host name too. Repeatable."),
    allow_actions: bool = flag("--allow-actions", "Allow pause, resume, redrive, edit and purge."),
    hide_payloads: bool = flag("--hide-payloads", "Show, search and export no bodies."),
    trace_url: str | None = option("URL", "Link to traces here; it has {trace_id}."),
    interval: str | None = option("T", "Time between counts: 2s, and 15s on SQS."),
    open_browser: bool = flag("--open", "Open it in a browser."),
) -> None:
    """Serve the web console, and print its link. Read-only unless told otherwise."""
    try:
        from unibus.console import app as make_console
        from unibus.console import guard, server
    except ImportError as error:
        raise CommandError(str(error)) from None
    if not host.strip():  # An unset shell variable must not open it to the network.
        raise CommandError("--host is empty. Give an address, or leave it out.")
    chosen = _chosen_token()
    token = chosen or secrets.token_urlsafe(24)
    # The application's own bus, if there is one, so that its models validate an edit.
    bus = target.application.bus
    name = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    application = make_console(
        bus,
        authorize=guard.by_token(token),
        hosts=[name, *(allow_host or ())],
        allow_actions=allow_actions,
        hide_payloads=hide_payloads,
        trace_url=trace_url,
        interval=None if interval is None else seconds(interval, "--interval"),
    )

    @contextlib.asynccontextmanager
    async def running() -> AsyncIterator[None]:
        with server.listen(host, port) as listener:
            # A wrong URL or password ends the command, as it does any other.
            async with target.application.bare_bus():
                pass
            async with server.serving(application, listener):
                log_like_a_service("WARNING", ["unibus"])
                address, bound = listener.getsockname()[:2]
                mode = "actions allowed" if allow_actions else "read-only"
                err(f"The console for {bus.url}, namespace {bus.namespace} ({mode}):")
                link = f"http://{name}:{bound}/?token="
                # A lasting token stays out of the logs that collect a service's output.
                out(link + (f"${TOKEN_VARIABLE}" if chosen else token))
                if not ipaddress.ip_address(address).is_loopback:
                    err("Other machines can reach it, and it has no TLS: put a proxy in front.")
                if open_browser:
                    webbrowser.open(link + token)
                yield

    run_until_signalled(running)


def _chosen_token() -> str | None:
    if (given := os.environ.get(TOKEN_VARIABLE)) is None:
        return None
    if not re.fullmatch(r"[A-Za-z0-9._~-]{16,}", token := unquoted(given)):
        raise CommandError(
            f"{TOKEN_VARIABLE} must have at least 16 characters, all letters, digits or . _ ~ -. "
            '"openssl rand -hex 24" makes one.'
        )
    return token
