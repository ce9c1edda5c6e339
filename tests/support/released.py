"""The releases of unibus, taken from git, and programs that run with them.

    process = await released.start(Path(__file__).with_name("worker.py"), url, stdout=PIPE)
    output = await released.run("-m", "unibus", "stats", "orders", "billing")

The release's code and entry points come first on the program's path. Everything else, such as the
client libraries, is today's: one that only the release needs belongs in the dev group.
"""

import asyncio
import atexit
import dataclasses
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from localbrokers import Unavailable
from support.prerequisites import required

FORMAT_1, FORMAT_2 = COMMITS = "33db458", "ec6b05a"
REPOSITORY = Path(__file__).parents[2]

# Runs what follows as `python` would, once it is sure which unibus it has.
_LAUNCHER = """
import importlib.metadata, importlib.util, pathlib, runpy, sys

release = pathlib.Path(__file__).parent
for package in (*release.glob("src/*"), *release.glob("adapters/*")):
    origin = pathlib.Path(importlib.util.find_spec(package.name).origin)
    assert origin.parent == package, f"{package.name} is not the released one: {origin}"
for entry in importlib.metadata.entry_points(group="unibus.adapters"):
    if entry.dist.name == "unibus":
        assert entry.dist.locate_file("") == release / "metadata", f"{entry} is today's"
del sys.argv[0]
if sys.argv[0] == "-m":
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
else:
    sys.path[0] = str(pathlib.Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
"""

_DECLARE = """
import asyncio, json, pkgutil, sys
from importlib.metadata import entry_points
from unibus.driver import Config, GroupSpec, TopicSpec, Url

async def main(url, namespace, topic, name):
    adapter = entry_points(group="unibus.adapters")[url.partition(":")[0]].load()
    config = Config(url=Url.parse(url), namespace=namespace, options=adapter.options())
    transport = pkgutil.resolve_name(adapter.transport)(config)
    await transport.open()
    topic = await transport.declare_topic(TopicSpec(**topic))
    await transport.declare_group(GroupSpec(topic, name))
    await transport.close()

asyncio.run(main(*json.loads(sys.argv[1])))
"""


def tree(commit=FORMAT_1):
    """A folder with the release's files. Without git history, skips the test or fails it in CI."""
    with required():
        return export(REPOSITORY, commit)


@functools.cache
def export(repository, commit=FORMAT_1):
    try:
        archive = subprocess.run(
            ["git", "archive", commit], cwd=repository, capture_output=True, check=True
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise Unavailable(
            f"This test runs the release, so it needs git and the history back to {commit}. "
            "Use a full clone, or run `git fetch --unshallow`."
        ) from None
    folder = Path(tempfile.mkdtemp(prefix="unibus-release-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    (folder / "launch.py").write_text(_LAUNCHER)
    (folder / "declare.py").write_text(_DECLARE)
    _write_metadata(folder)
    return folder


def _write_metadata(folder):
    """Hide today's installed entry points, which may name modules that the release lacks."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / "metadata" / f"unibus-{project['version']}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: unibus\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def command(*arguments, commit=FORMAT_1):
    """The command for a script, or for "-m" and a module. Run it with `environment()`."""
    return [sys.executable, str(tree(commit) / "launch.py"), *map(str, arguments)]


def environment(base=os.environ, commit=FORMAT_1):
    path = [str(tree(commit) / part) for part in ("src", "adapters", "metadata")]
    joined = os.pathsep.join(filter(None, [*path, base.get("PYTHONPATH")]))
    # Without bytecode, every program would compile the whole release.
    return {**base, "PYTHONPATH": joined, "PYTHONDONTWRITEBYTECODE": ""}


async def start(*arguments, env=os.environ, commit=FORMAT_1, **options):
    """Start a program with the release. The caller ends it and waits for it."""
    return await asyncio.create_subprocess_exec(
        *command(*arguments, commit=commit), env=environment(env, commit), **options
    )


async def run(*arguments, **options):
    """Run a program with the release, require that it succeeds, and return its output."""
    process = await start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    try:
        output, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    assert process.returncode == 0, errors.decode()
    return output.decode()


async def declare_format_1(url, namespace, group):
    """Have the first release declare a `GroupSpec` and its topic."""
    topic = dataclasses.asdict(group.topic)
    del topic["keeps_early"]
    arguments = [url, namespace, topic, group.name]
    await run(tree() / "declare.py", json.dumps(arguments))
