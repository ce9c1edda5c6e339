"""The capability table is current, and the contract suite covers both sides of each feature."""

import dataclasses
import uuid

import pytest

import capabilities
import unibus_memory
from unibus.driver import Capabilities
from unibus.testing import contract

FIELDS = [field.name for field in dataclasses.fields(Capabilities)]
# No call asks for these, so there is none to refuse.
UNASKED = ("persistent", "early_messages", "keys_aside")
REFUSABLE = [name for name in capabilities.FEATURES if name not in UNASKED]


def test_the_page_is_current():
    assert capabilities.PAGE.read_text() == capabilities.page(), "Run scripts/capabilities.py."


def test_every_field_has_one_row():
    rows = [name for section in capabilities.SECTIONS.values() for name in section]
    assert sorted(rows) == sorted(FIELDS)


def test_cases_name_only_real_fields():
    named = {name for case in contract.cases() for name in case.needs + case.lacks}
    assert named <= set(FIELDS)


@pytest.mark.parametrize("name", [*capabilities.FEATURES, "max_retention", "max_lease"])
def test_whoever_declares_a_capability_gets_a_case_for_it(name):
    declaring = [a for a in capabilities.built_in() if getattr(a.capabilities, name)]
    assert declaring
    for adapter in declaring:
        assert any(name in case.needs for case in contract.cases(adapter.capabilities)), (
            adapter.name
        )


@pytest.mark.parametrize("feature", REFUSABLE)
async def test_an_undeclared_feature_has_a_case_that_expects_unsupported(feature, monkeypatch):
    def declare(value):
        adapter = unibus_memory.ADAPTER
        changed = dataclasses.replace(adapter.capabilities, **{feature: value})
        monkeypatch.setattr(
            unibus_memory, "ADAPTER", dataclasses.replace(adapter, capabilities=changed)
        )
        return changed

    cases = [case for case in contract.cases(declare(False)) if feature in case.lacks]
    assert cases
    for case in cases:
        declare(False)
        await case.run(f"memory://{uuid.uuid4().hex}")
        # With the feature let through, the case must miss its error.
        declare(True)
        with pytest.raises(contract.Broken, match="Unsupported"):
            await case.run(f"memory://{uuid.uuid4().hex}")
