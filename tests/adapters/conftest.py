"""The adapter guide's example, built as a wheel."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from unibus._util import plugins

EXAMPLE = Path(__file__).parents[2] / "examples/redis_adapter"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with the example installed in it, so that it stays out of the environment."""
    folder = tmp_path_factory.mktemp("redis-adapter")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=EXAMPLE, check=True, capture_output=True, timeout=120)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    plugins.registered.cache_clear()
    yield
    plugins.registered.cache_clear()
