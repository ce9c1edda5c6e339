import os

from unibus import cli


def test_a_case_that_needs_fork_or_signals_is_skipped_by_name(monkeypatch, tmp_path, capsys):
    monkeypatch.delattr(os, "fork")
    assert cli.main(["contract", f"sqlite:///{tmp_path}/bus.db", "--promise", "1"]) == 0
    assert "a_forked_one_stores_or_raises\n  Skipped. " in capsys.readouterr().out
