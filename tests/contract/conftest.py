import importlib
from pathlib import Path

import pytest

from unibus._util import plugins


@pytest.fixture
def variant(tmp_path, monkeypatch):
    """`variant(name)` is the URL of an adapter in faulty_adapters.py, installed for this test."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    schemes = importlib.import_module("faulty_adapters").ADAPTERS
    info = tmp_path / "site" / "faulty_adapters-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty-adapters\nVersion: 1\n")
    entries = "".join(f"{scheme} = faulty_adapters:{scheme}\n" for scheme in schemes)
    (info / "entry_points.txt").write_text(f"[unibus.adapters]\n{entries}")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", f"{info.parent}:{Path(__file__).parent}", prepend=":")
    plugins.registered.cache_clear()
    yield lambda name: f"{name.lower()}:///{tmp_path}/bus.db"
    plugins.registered.cache_clear()
