"""The suite catches a faulty adapter, under the promise that it breaks and for the right reason."""

import re

import pytest

from unibus.testing import contract

pytestmark = pytest.mark.slow

FAULTS = [
    ("ConfirmsUnstored", 1, "a_batch_stores_every_item", "to be handled.*saw 10 runs"),
    ("IgnoresNamespaces", 2, "namespaces_never_see", "to be handled|unexpected or repeated"),
    ("AcksOnReceipt", 3, "later_successes_do_not_acknowledge_an", r"\['first'\] to be handled"),
    ("RetriesThroughTheTopic", 4, "a_retry_is_seen_by_no_other", "the group that did not fail"),
    ("DropsDeadLetters", 5, "a_rejected_message", r"1 dead letters; there are 0: \[\].*#1 failed"),
    ("NeverCountsDeliveries", 5, "a_message_that_kills", "killed 6 workers"),
    ("Reorders", 6, "a_key_runs_one_at_a_time", "ran out of order"),
    ("NeverExtends", 7, "running_and_buffered", "The runs in the"),
    ("Hoards", 7, "a_worker_runs_and_holds", "ready=0, in_flight=40"),
    ("CountsNothing", 7, "a_worker_runs_and_holds", "in_flight is None"),
    ("NeverHandsBack", 8, "stop_finishes_what_runs", "to be handled"),
    ("LeavesATask", 8, "a_bus_can_be_run_again", "tasks to end.*sleep"),
    ("StallsSilently", 9, "a_group_deleted", "the subscription to resume"),
    ("TrimsHeaders", 10, "awkward_headers", "The headers of"),
    ("DropsRepeatedIds", 11, "without_dedup_a_repeated_id", "all three copies.*saw 2 runs"),
    ("AgreesWithAnyTopic", 12, "a_topic_with_other_partitions", "expected TopicMismatch"),
    ("Boastful", 12, "a_bound_resource", "nothing was raised"),
]


@pytest.mark.parametrize(("name", "promise", "start", "reason"), FAULTS, ids=[f[0] for f in FAULTS])
async def test_a_faulty_adapter_is_caught(variant, name, promise, start, reason):
    [case] = [c for c in contract.cases() if c.promise == promise and c.name.startswith(start)]
    # Most faults show as a wait that runs out. This one needs time for processes to start.
    patience = 60 if name == "NeverCountsDeliveries" else 4
    with pytest.raises(contract.Broken, match=re.compile(reason, re.DOTALL)):
        await case.run(variant(name), patience=patience)


def test_every_promise_has_cases_and_a_faulty_adapter():
    assert {case.promise for case in contract.cases()} == set(contract.PROMISES)
    assert {promise for _, promise, _, _ in FAULTS} == set(contract.PROMISES)


async def test_a_verdict_blames_only_the_promise_that_is_broken(variant):
    verdicts = await contract.verify(variant("AgreesWithAnyTopic"), promises=[9, 12])
    assert [(v.promise, v.status) for v in verdicts] == [(9, "held"), (12, "failed")]


async def test_an_adapter_that_declares_less_is_unsupported_not_failed(variant):
    order, downgrade = await contract.verify(variant("Modest"), promises=[6, 12])
    assert (order.status, downgrade.failures) == ("unsupported", [])
    assert {result.case.name for result in downgrade.results} >= {
        "an_ordered_topic_is_unsupported_unless_declared",
        "a_temporary_group_is_unsupported_unless_declared",
        "retention_beyond_the_declared_ceiling_is_unsupported",
        "a_lease_beyond_the_declared_ceiling_is_unsupported",
    }
