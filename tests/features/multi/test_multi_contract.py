"""A quick part of the contract suite on two brokers. `unibus contract --url A --url B` has all."""

import uuid

import pytest

from unibus import Bus
from unibus.testing import contract

QUICK = {
    "retry_later_spends_no_attempt",
    "rules_choose_what_is_retried_and_middleware_hears_of_the_rest",
    "an_open_breaker_spends_no_attempts",
    "a_mended_message_reaches_its_group_alone_and_passes_dedup",
    "a_search_finds_a_message_by_key_and_consumes_nothing",
    "a_batch_stores_every_item_under_the_id_returned_for_it",
    "deleting_a_group_spares_the_others",
    "an_at_most_once_group_repeats_nothing",
    "a_request_gets_its_own_reply_or_its_responders_failure",
    "a_redrive_reaches_one_group_with_the_same_id_and_fresh_attempts",
    "a_key_resumes_in_order_on_the_next_worker",
    "a_worker_runs_and_holds_no_more_than_it_was_told",
    "stop_finishes_what_runs_and_hands_back_the_rest_at_once",
    "a_bus_can_be_run_again_and_leaves_no_task_behind",
    "a_topic_deleted_under_its_worker_and_publisher_is_restored",
    "awkward_headers_bytes_keys_and_ids_survive_retry_and_redrive",
    "a_plain_topic_cannot_be_taken_for_an_ordered_one",
}
CASES = {case.name: case for case in contract.cases(Bus(["memory://", "sqlite:///x"]).capabilities)}


@pytest.mark.parametrize("name", sorted(QUICK))
async def test_contract_on_two_brokers(name, tmp_path):
    await CASES[name].run(f"sqlite:///{tmp_path}/bus.db memory://{uuid.uuid4().hex}")
