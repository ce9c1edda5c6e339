"""Start a broker's container through testcontainers, wait for it, and remove it."""

from __future__ import annotations

import contextlib
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from unibus.errors import UnibusError
from unibus.testing.containers.images import HOST, RECIPES, Recipe, choose_image

if TYPE_CHECKING:
    from testcontainers.core.container import DockerContainer

LABEL = "unibus.broker"
PING_SECONDS = 3
PING_VERSION = "1.44"
START_SECONDS = 240.0
GREETING_SECONDS = 10
GREETING_BYTES = 12
LOG_LINES = 20

_configuring = threading.Lock()


class ContainerError(UnibusError):
    """A broker's container cannot be started or removed."""


class NoEngine(ContainerError):
    """No container engine on this machine answers, or the extra `testing` is not installed."""


@dataclass(frozen=True)
class Container:
    """A broker that is ready for clients."""

    name: str
    """What the engine calls the container."""
    image: str
    url: str
    environment: Mapping[str, str]
    """Variables that its clients need: dummy credentials, for `sqs`."""
    caveat: str | None
    """What to say beside any result, if this is not the real broker."""


@contextlib.contextmanager
def start(
    backend: str,
    *,
    image: str | None = None,
    keep: bool = False,
    on_progress: Callable[[str], object] = lambda text: None,
) -> Iterator[Container]:
    """Run a broker on a free loopback port, and remove it with its data afterwards.

    With `keep`, a broker that became ready is left running.
    """
    image = choose_image(backend, image)
    recipe = RECIPES[backend]
    require_engine()
    from docker.errors import ImageNotFound, NotFound
    from testcontainers.core.container import DockerContainer

    name, ready = f"unibus-{backend}-{uuid.uuid4().hex[:10]}", False
    with _errors(f"Cannot start {image}"):
        container = DockerContainer(image, name=name)
    client = container.get_docker_client().client
    try:
        # Ahead of the start, so that the chosen port does not lie unclaimed during a download.
        with _errors(f"Cannot pull {container.image}"):
            try:
                client.images.get(container.image)
            except ImageNotFound:
                on_progress(f"Pulling {container.image}")
                client.images.pull(container.image)
        on_progress(f"Starting {container.image}")
        with _errors(f"Cannot start {container.image}"):
            port = _launch(container, backend, recipe)
            _wait(container, port, recipe)
        ready = True
        url = recipe.url.format(address=f"{HOST}:{port}")
        yield Container(name, container.image, url, recipe.client_environment, recipe.caveat)
    finally:
        with contextlib.closing(client), _errors(f"Cannot remove the container {name}"):
            if not (keep and ready):
                # By name: an interrupted request may have made a container and not returned it.
                with contextlib.suppress(NotFound):
                    client.containers.get(name).remove(force=True, v=True)


def require_engine() -> None:
    """Raise `NoEngine` unless one on this machine answers. Prints nothing."""
    try:
        import docker
        from testcontainers.core.docker_client import get_docker_host
    except ImportError as error:
        hint = 'Install the extra "testing".'
        raise NoEngine(f"Containers need the module {error.name}. {hint}") from None
    address = get_docker_host()
    try:
        parts = urlsplit(address or "unix://")
        remote = parts.scheme not in ("unix", "http+unix", "npipe") and (
            parts.scheme == "ssh" or parts.hostname not in ("localhost", HOST, "::1")
        )
    except ValueError:
        remote = True
    if remote:
        raise NoEngine(
            "DOCKER_HOST or the Docker context names no engine on this machine, and brokers are "
            "published on loopback only. Use a local engine, or give a broker's URL."
        )
    settings = docker.utils.kwargs_from_env() | ({"base_url": address} if address else {})
    # Left to itself the client first asks for the version, which takes a busy Podman seconds.
    settings |= {"version": PING_VERSION, "timeout": PING_SECONDS}
    try:
        with contextlib.closing(docker.DockerClient(**settings)) as client:
            client.ping()
    except docker.errors.APIError:
        return  # An engine that dislikes that version has answered all the same.
    except (docker.errors.DockerException, OSError) as error:
        where = address or "the default socket"
        if "Permission denied" in str(error):
            raise NoEngine(f"This user may not use the container engine at {where}.") from error
        raise NoEngine(
            f"No container engine answers at {where}. Start Docker or Podman, or set DOCKER_HOST."
        ) from error


@contextlib.contextmanager
def _errors(what: str) -> Iterator[None]:
    from docker.errors import DockerException

    try:
        yield
    except (DockerException, OSError) as error:
        raise ContainerError(f"{what}: {getattr(error, 'explanation', None) or error}") from error


def _launch(container: DockerContainer, backend: str, recipe: Recipe) -> int:
    from testcontainers.core.config import testcontainers_config as config

    # Kafka must be told its published port before it starts, so the engine cannot choose it.
    with socket.create_server((HOST, 0)) as probe:
        port: int = probe.getsockname()[1]
    # with_bind_ports takes no address, and would publish on every interface.
    container.ports[f"{recipe.port}/tcp"] = (HOST, port)  # type: ignore[assignment]
    for variable, value in recipe.environment.items():
        container.with_env(variable, value.format(address=f"{HOST}:{port}"))
    for target, source in recipe.files.items():
        container.with_copy_into_container(source.read_bytes(), target)
    if recipe.command:
        container.with_command(list(recipe.command))
    container.with_kwargs(labels={LABEL: backend}, entrypoint=list(recipe.entrypoint) or None)
    # Ryuk, the reaper of testcontainers, holds the engine's socket and listens on every interface.
    with _configuring:
        before, config.ryuk_disabled = config.ryuk_disabled, True
        try:
            container.start()
        finally:
            config.ryuk_disabled = before
    return port


def _wait(container: DockerContainer, port: int, recipe: Recipe) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not all(_answers(port, *greeting) for greeting in recipe.greetings.items()):
        container.reload()
        if container.status not in ("created", "running"):
            problem = "exited before it was ready"
        elif time.monotonic() > deadline:
            problem = f"does not answer at {HOST}:{port} after {START_SECONDS:.0f} s"
        else:
            time.sleep(0.25)
            continue
        log = container.get_wrapped_container().logs(tail=LOG_LINES).decode(errors="replace")
        raise ContainerError(f"{container.image} {problem}. Its log ends:\n{log.rstrip()}")


def _answers(port: int, request: bytes, pattern: bytes) -> bool:
    # An engine's proxy accepts connections before the broker does, so connecting proves nothing.
    try:
        with socket.create_connection((HOST, port), timeout=GREETING_SECONDS) as connection:
            connection.sendall(request)
            with connection.makefile("rb") as answer:
                return re.match(pattern, answer.read(GREETING_BYTES), re.DOTALL) is not None
    except OSError:
        return False
