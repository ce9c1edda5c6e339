"""Install and build everything, and then run `sealed` in namespaces of its own."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from localbrokers.install import PROJECT, Unavailable, run

from . import images

# Debian's packages, each with a file that shows it is installed.
PACKAGES = {
    "podman": "podman",
    "runc": "runc",
    "netavark": "netavark",
    "aardvark-dns": "aardvark-dns",
    "iptables": "iptables",
    "iproute2": "ip",
    "util-linux": "unshare",
}
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def _missing() -> list[str]:
    path = os.pathsep.join([PATH, "/usr/lib/podman", "/usr/libexec/podman"])
    return [name for name, program in PACKAGES.items() if not shutil.which(program, path=path)]


def install_podman() -> None:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unavailable(
            "this needs root on Linux, to make namespaces. With an engine that can pull images, "
            "run `unibus contract --container all` instead"
        )
    if (missing := _missing()) and shutil.which("apt-get"):
        print(f"Installing {' '.join(missing)} with apt-get", flush=True)
        run(["apt-get", "update"])
        install = ["apt-get", "install", "--yes", "--no-install-recommends", *missing]
        run(install, {"DEBIAN_FRONTEND": "noninteractive"})
    if missing := _missing():
        raise Unavailable(f"install these packages: {' '.join(missing)}")


def install_wheel(work: Path) -> None:
    print(f"Installing the wheel in {work / 'venv'}", flush=True)
    run([sys.executable, "-m", "build", "--wheel", "--outdir", work, PROJECT])
    [wheel] = work.glob("*.whl")
    run([sys.executable, "-m", "venv", "--without-pip", work / "venv"])
    pip = [sys.executable, "-m", "pip", "--python", str(work / "venv/bin/python")]
    run([*pip, "install", f"{wheel}[{','.join(images.BUILDERS)},testing]"])


def seal(work: Path, arguments: list[str]) -> int:
    """With its own process ids, nothing that the run starts can outlive it."""
    unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    # Process 1 inherits every orphan, and a shell reaps them.
    init = ["bash", "-c", '"$@"; exit $?', "init"]
    python = [str(work / "venv/bin/python"), "-m", "containertest.sealed"]
    env = {
        "PATH": PATH,
        "HOME": str(work),
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(PROJECT / "scripts"),
    }
    with subprocess.Popen([*unshare, *init, *python, *arguments], cwd=work, env=env) as process:
        try:
            return process.wait()
        finally:
            process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/test-containers",
        description="Run the contract suite from the wheel, in images made from the local brokers.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(images.BUILDERS))
    parser.add_argument("-p", "--promise", action="append", default=[], metavar="N")
    args = parser.parse_args()
    names = list(dict.fromkeys(args.names or images.BUILDERS))
    for name in names:
        if name not in images.BUILDERS:
            parser.error(f"unknown broker {name!r}; choose from {', '.join(images.BUILDERS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        install_podman()
        with tempfile.TemporaryDirectory(prefix="unibus-containers-") as folder:
            install_wheel(Path(folder))
            for name in names:
                print(f"Packing {name}", flush=True)
                images.build(name, Path(folder))
            return seal(Path(folder), [*names, *(f"--promise={n}" for n in args.promise)])
    except Unavailable as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
