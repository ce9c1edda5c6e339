"""Root file systems made from the local brokers.

Each takes the port, variables and command of the official image that it stands in for.
"""

import io
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Collection
from importlib.metadata import version
from pathlib import Path

from localbrokers import KINDS, Unavailable
from localbrokers.install import cached, run
from localbrokers.jvm import JVM_OPTIONS, java

_TOOLS = "sh bash basename cat dirname env expr grep id mkdir readlink sed setpriv sleep uname"

# KafkaDockerWrapper is what turns variables into settings in the official image too.
_KAFKA = """\
#!/bin/sh -e
java="{java} {options} -cp /opt/kafka/libs/*"
set -f
$java kafka.docker.KafkaDockerWrapper setup -D /tmp/none -M /tmp/none -F /tmp
exec $java kafka.Kafka /tmp/server.properties
"""

# The server refuses to run as root.
_POSTGRES = """\
#!/bin/sh -e
as="setpriv --reuid=999 --regid=999 --clear-groups"
echo "$POSTGRES_PASSWORD" >/tmp/password
$as initdb -D /tmp/data --pwfile=/tmp/password --auth=scram-sha-256 --encoding=UTF8 --no-sync
echo "host all all all scram-sha-256" >>/tmp/data/pg_hba.conf
exec $as postgres -D /tmp/data -h '*' -k ''
"""


class Root:
    """A tar archive of files from this machine, with the libraries that they load."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._files: set[Path] = set()
        self._binaries: list[Path] = []

    def copy(self, source: Path, target: Path | None = None, skip: Collection[str] = ()) -> None:
        """Links are followed, unless they stay inside the folder that is being copied."""
        self._copy(source, target or source, source.resolve(), skip)

    def _copy(self, source: Path, target: Path, top: Path, skip: Collection[str]) -> None:
        if target in self._files or not source.exists():
            return
        self._files.add(target)
        real = source.resolve()
        if source.is_symlink() and real != top and real.is_relative_to(top):
            self._archive.add(source, str(target), recursive=False)
            return
        self._archive.add(real, str(target), recursive=False)
        if real.is_dir():
            for child in sorted(real.iterdir()):
                if child.name not in skip:
                    self._copy(child, target / child.name, top, skip)
        elif ".so" in real.suffixes or real.stat().st_mode & 0o100:
            with real.open("rb") as file:
                if file.read(4) == b"\x7fELF":
                    self._binaries.append(real)

    def write(self, target: str, text: str, mode: int = 0o644) -> None:
        entry = tarfile.TarInfo(target)
        entry.size, entry.mode = len(text.encode()), mode
        self._archive.addfile(entry, io.BytesIO(text.encode()))

    def system(self) -> None:
        """What shell scripts and runtimes expect of any system."""
        for name in _TOOLS.split():
            self.copy(Path(shutil.which(name) or name), Path("/bin", name))
        self.write("/usr/bin/env", '#!/bin/sh\nexec /bin/env "$@"\n', 0o755)
        self.write("/etc/passwd", "root:x:0:0::/tmp:/bin/sh\npostgres:x:999:999::/tmp:/bin/sh\n")
        self.copy(Path("/usr/lib/locale/C.utf8"))
        folder = tarfile.TarInfo("/tmp")
        folder.type, folder.mode = tarfile.DIRTYPE, 0o1777
        self._archive.addfile(folder)

    def libraries(self) -> None:
        # ldd fails on a static program, which needs nothing.
        listing = subprocess.run(["ldd", *self._binaries], capture_output=True, text=True).stdout
        for found in sorted(set(re.findall(r"(/\S+) \(0x", listing))):
            self.copy(Path(found).resolve() if "/../" in found else Path(found))
            if found.endswith("/libc.so.6"):
                # Kafka's zstd needs this, and is in a jar, where ldd does not look.
                self.copy(Path(found).with_name("libpthread.so.0"))


def _rabbitmq(root: Root) -> list[str]:
    prefix = KINDS["rabbitmq"].install().parents[1]
    if not (prefix / "conda-meta").exists():
        raise Unavailable("rabbitmq: the image is made from conda-forge's; install micromamba")
    root.system()
    root.copy(prefix, skip=("include", "man", "doc", "examples", "src"))
    return [
        f"ENV PATH={prefix}/bin:/bin",
        "ENV HOME=/tmp",
        "ENV LANG=C.UTF-8",
        "ENV RABBITMQ_LOGS=-",
        'CMD ["rabbitmq-server"]',
    ]


def _kafka(root: Root) -> list[str]:
    program = java().resolve()
    root.system()
    root.copy(program.parents[1], skip=("jmods", "man", "legal", "include", "docs", "src.zip"))
    root.copy(KINDS["kafka"].install() / "libs", Path("/opt/kafka/libs"))
    script = _KAFKA.format(java=program, options=" ".join(JVM_OPTIONS))
    root.write("/etc/kafka/docker/run", script, 0o755)
    return ["ENV PATH=/bin", 'CMD ["/etc/kafka/docker/run"]']


def _nats(root: Root) -> list[str]:
    root.copy(KINDS["nats"].install(), Path("/nats-server"))
    return ['ENTRYPOINT ["/nats-server"]']


def _sqs(root: Root) -> list[str]:
    """Stock moto: `unibus contract` has to bring the corrections itself."""
    pins = [f"moto[sns,sqs]=={version('moto')}"]
    pins += [f"{name}=={version(name)}" for name in ("flask", "flask-cors")]
    packages = cached(
        f"moto-{version('moto')}-{sys.implementation.cache_tag}",
        lambda target: run([sys.executable, "-m", "pip", "install", "--target", target, *pins]),
    )
    python = Path(sys.executable).resolve()
    root.system()
    root.copy(python)
    root.copy(Path(sysconfig.get_path("stdlib")), skip=("site-packages", "test", "idlelib"))
    root.copy(packages, Path("/opt/moto"))
    root.write("/bin/python3", f'#!/bin/sh\nexec {python} "$@"\n', 0o755)
    return [
        "ENV PATH=/bin",
        "ENV PYTHONPATH=/opt/moto",
        'ENTRYPOINT ["python3", "-m", "moto.server", "-H", "0.0.0.0"]',
    ]


def _postgres(root: Root) -> list[str]:
    prefix = KINDS["postgres"].install().parents[1]
    if not (prefix / "conda-meta").exists():
        raise Unavailable("postgres: the image is made from conda-forge's; install micromamba")
    root.system()
    root.copy(prefix, skip=("include", "man", "doc"))
    root.write("/run-postgres", _POSTGRES, 0o755)
    return [f"ENV PATH={prefix}/bin:/bin", 'CMD ["/run-postgres"]']


BUILDERS: dict[str, Callable[[Root], list[str]]] = {
    "rabbitmq": _rabbitmq,
    "kafka": _kafka,
    "nats": _nats,
    "sqs": _sqs,
    "postgres": _postgres,
}


def build(name: str, folder: Path) -> None:
    """Write NAME.tar, and NAME.changes with the instructions for `podman import`."""
    with tarfile.open(folder / f"{name}.tar", "w") as archive:
        root = Root(archive)
        changes = BUILDERS[name](root)
        root.libraries()
    (folder / f"{name}.changes").write_text("\n".join(changes))
