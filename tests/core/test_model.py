"""Features and troubles, combined at random on virtual time, break none of the engine's rules."""

import json
import os
import runpy
from pathlib import Path

import pytest

from support import released

MODEL = Path(__file__).with_name("model.py")
broken_rules = runpy.run_path(str(MODEL))["broken_rules"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("UNIBUS_TEST_SEEDS", 40))))
def test_a_random_day_breaks_no_rule(seed):
    assert broken_rules(seed) == {}


@pytest.mark.slow
async def test_the_model_finds_the_faults_of_a_release_that_has_them():
    env = {**os.environ, "PYTHONPATH": str(MODEL.parents[1])}
    # Each rule is broken by at least two of these seeds.
    output = await released.run(MODEL, 23, 25, 28, 33, 43, env=env, commit=released.FORMAT_2)
    found = {rule for line in output.splitlines() for rule in json.loads(line)}
    assert found >= {"skipped", "pause", "rate", "starved"}
