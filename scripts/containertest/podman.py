"""A private Podman, with all its state in the working directory and in this mount namespace."""

import json
import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TIMEOUT = 600

# crun fails on hybrid cgroups. The default limits can be above those that root may set.
_CONTAINERS = """\
[containers]
default_ulimits = ["nofile={files}:{files}", "nproc={processes}:{processes}"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "{work}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""
_STORAGE = """\
[storage]
driver = "overlay"
graphroot = "{work}/storage"
runroot = "/run/storage"
"""


def run(*argv: str | Path) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(map(str, argv))}` failed:\n{done.stderr}{done.stdout}")
    return done.stdout


def until(condition: Callable[[], object], seconds: float = 60) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def containers() -> list[Any]:
    return list(json.loads(run("podman", "ps", "--all", "--format", "json")))


def _limit(kind: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)


@contextmanager
def service(work: Path) -> Iterator[None]:
    """Run the engine, and point this process and its children at it."""
    run("ip", "link", "set", "lo", "up")
    for folder in ("/run", "/dev/shm", "/var/lib/containers"):
        if Path(folder).is_dir():
            run("mount", "-t", "tmpfs", "tmpfs", folder)
    files, processes = _limit(resource.RLIMIT_NOFILE), _limit(resource.RLIMIT_NPROC)
    for name, text in (("containers", _CONTAINERS), ("storage", _STORAGE)):
        (work / f"{name}.conf").write_text(text.format(work=work, files=files, processes=processes))
    socket = Path("/run/podman.sock")
    os.environ.update(
        CONTAINERS_CONF=str(work / "containers.conf"),
        CONTAINERS_STORAGE_CONF=str(work / "storage.conf"),
        DOCKER_HOST=f"unix://{socket}",
    )
    command = ["podman", "system", "service", "--time=0", f"unix://{socket}"]
    log = work / "podman.log"
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as engine:
        try:
            if not until(lambda: socket.exists() or engine.poll() is not None) or engine.poll():
                raise RuntimeError(f"Podman's service did not start:\n{log.read_text()}")
            yield
        finally:
            engine.terminate()


def load(name: str, work: Path) -> str:
    """Make an image of what `images.build` wrote, and return its name."""
    image = f"localhost/unibus-{name}:local"
    changes = (work / f"{name}.changes").read_text().splitlines()
    run("podman", "import", *(f"--change={line}" for line in changes), work / f"{name}.tar", image)
    return image
