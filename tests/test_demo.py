"""`make demo`, on every backend."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
OUTCOME = """== Outcome
moderation: handled bread, cats, concert, drone; garbled is a dead letter
   encoder: handled bread, cats, concert, drone; concert failed 2 times; drone failed 3 times
   indexer: handled bread, cats, concert, drone
     feeds: handled bread, cats, concert, drone
"""


def demo(*arguments, **variables):
    command = [sys.executable, ROOT / "scripts" / "demo.py", *arguments]
    pipe, environment = subprocess.PIPE, os.environ | variables
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment) as process:
        try:
            out, err = process.communicate(timeout=200)
        finally:
            process.terminate()  # Not killed, so that it stops its workers.
    return process.returncode, out, err


def test_the_demo_has_the_same_outcome_everywhere(backend, url):
    status, out, err = demo(backend, **{f"UNIBUS_TEST_{backend.upper()}_URL": url})
    assert status == 0, out + err
    assert OUTCOME in out
    assert out.count("retrying in") == 4 and out.count("is dead-lettered") == 2
    assert "Redrove 1 dead letter" in out


def test_the_demo_fails_when_something_else_happens(tmp_path):
    example = shutil.copytree(ROOT / "examples" / "video_platform", tmp_path / "example")
    source = (example / "app.py").read_text()
    (example / "app.py").write_text(source.replace("message.attempt < 3", "message.attempt < 4"))
    status, out, err = demo("memory", "--example", example)
    assert status == 1 and "passed" not in out
    assert "missing run: ('encoder', 'concert', 3, 'done')" in err
