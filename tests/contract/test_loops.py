"""A few cases under other task factories. `make test-loops` runs them all."""

import pytest

from matrix import runs
from support.prerequisites import required

CASES = (
    "a_batch_stores_every_item",
    "a_request_gets_its_own_reply",
    "a_key_resumes_in_order_on_the_next_worker",
    "stop_finishes_what_runs",
    "a_bus_can_be_run_again",
    "awkward_headers",
)


@pytest.mark.slow
@pytest.mark.parametrize("loop", runs.LOOPS)
def test_the_promises_hold_under_another_task_factory(loop, backend, url):
    if loop == "eager":
        with required():
            runs.eager_python()
    outcome = runs.under_loop(loop, backend, url, CASES)
    assert not outcome.failed, "\n".join(f"{case}: {why}" for case, why in outcome.failed.items())
    assert outcome.passed >= len(CASES)
