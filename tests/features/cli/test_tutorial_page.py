"""Follows the tutorial and the guides as a reader would: saves each file and runs each command."""

import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import yaml

from support.doc_pages import blocks
from support.waiting import until_sync

DOCS = Path(__file__).parents[3] / "docs"
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)

pytestmark = pytest.mark.slow


def test_the_tutorial_prints_what_it_says(unibus, spawn, write, folder, monkeypatch):
    monkeypatch.delenv("UNIBUS_URL")
    monkeypatch.delenv("UNIBUS_NAMESPACE")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # As in a terminal.
    page = (DOCS / "tutorial.md").read_text()
    files = iter(blocks(page))
    workers, printed = [], ""

    def run(program, *arguments):
        if program == "unibus":
            result = unibus(*arguments)
            assert result.status == 0, result
            return result.out
        program = sys.executable if program == "python" else program
        result = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result
        return result.stdout

    def await_output(expected):
        for line in expected:
            pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))

            def shown(pattern=pattern, times=expected.count(line)):  # noqa: B008
                output = printed + workers[-1].out + workers[-1].err
                return len(re.findall(pattern, output)) >= times

            until_sync(shown, repr(line))

    for language, text in FENCE.findall(page):
        if language == "python":
            block = next(files)
            write(block.file, block.code)
        elif language == "toml":
            write("unibus.toml", text)
        elif language == "text":
            await_output(text.splitlines())
        elif text.startswith("unibus run"):
            assert not workers or workers[-1].stop() == 0
            workers.append(spawn(*shlex.split(text)[1:]))
            workers[-1].says("Running on")
        else:
            printed = "".join(run(*shlex.split(line)) for line in text.splitlines())

    assert workers[-1].stop() == 0 and (folder / "shop.db").exists()
    everything = "".join(worker.out for worker in workers)
    assert re.findall(r"charged \d+ for (\w+)", everything) == ["a3", "a4", "a5"]
    assert re.findall(r"receipt for (\w+)", everything) == ["a1", "a2", "a3", "a4", "a5", "a5"]
    assert everything.endswith("booked a5\nreversed a5\nbooked a6\nreversed a6\n")


@pytest.fixture
def shop(write):
    write("shop/__init__.py", "")
    for block in blocks((DOCS / "guides" / "layout.md").read_text()):
        write(block.file, block.code)


def fenced(page, language):
    found = FENCE.findall((DOCS / "guides" / page).read_text())
    return [text for kind, text in found if kind == language]


def test_the_check_for_breaking_changes_passes_and_then_catches_one(shop, unibus, folder):
    (text,) = fenced("evolving-events.md", "sh")
    save, check = (shlex.split(line, comments=True)[1:] for line in text.splitlines())
    assert unibus(*save).status == 0 and unibus(*check).status == 0
    events = folder / "shop" / "events.py"
    events.write_text(events.read_text().replace("cents: int", "amount: int"))
    assert unibus(*check).status == 1


def test_the_manifests_commands_run_and_their_probes_answer(shop, unibus, spawn, monkeypatch):
    def entered(manifest):
        (container,) = yaml.safe_load(manifest)["spec"]["template"]["spec"]["containers"]
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], variable["value"])
        return container

    job, deployment = fenced("kubernetes.md", "yaml")
    assert unibus(*entered(job)["command"][1:]).status == 0

    container = entered(deployment)
    *arguments, listed_port = container["command"][1:]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    worker = spawn(*arguments, port, "--health-host", "127.0.0.1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers(path):
        try:
            with opener.open(f"http://127.0.0.1:{port}{path}") as answer:
                return answer.status == 200
        except OSError:
            return False

    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        request = container[probe]["httpGet"]
        assert request["port"] == int(listed_port)
        until_sync(lambda path=request["path"]: answers(path), f"the {probe} to pass")
    assert worker.stop() == 0
