"""The code in the docs runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.doc_pages import run_page
from support.doc_types import write_packages
from unibus import Bus

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_runs_and_every_handler_gets_a_message(page, tmp_path):
    run_page(page.read_text(), tmp_path)


@pytest.mark.slow
def test_the_code_passes_a_strict_type_check(tmp_path):
    write_packages(WITH_CODE, tmp_path)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path],
        cwd=ROOT,  # For the settings, and the cache that `make lint` has filled.
        env=os.environ | {"MYPYPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout.replace(f"{tmp_path}/", "") + result.stderr


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    targets = {
        page: {
            (page.parent / link).resolve()
            for link in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
        }
        for page in PAGES
    }
    assert [link for links in targets.values() for link in links if not link.exists()] == []
    assert set(PAGES[1:]) - targets[PAGES[0]] == set()


def test_every_setting_is_documented():
    from unibus.settings import Settings

    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in page] == []


def test_every_url_of_a_version_or_service_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "FILE").write_text("a token, or credentials")
    table = (ROOT / "docs" / "deployments.md").read_text().partition("| Broker or service |")[2]
    rows = [line.split(" | ") for line in table.partition("\n\n")[0].splitlines()[2:]]
    assert {row[2] for row in rows} == {"Run", "Stand-in", "Read"}
    backends = {Bus(row[1].strip("`")).backend for row in rows}  # None is opened.
    assert backends == {"rabbitmq", "kafka", "nats", "sqs", "sqlite", "postgres"}
