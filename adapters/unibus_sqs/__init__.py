"""Amazon SNS and SQS: `sqs://REGION[?endpoint=URL]`.

A topic is an SNS topic and a group is an SQS queue subscribed to it, both FIFO if the topic is
ordered. A send is confirmed once AWS has stored it. A message stays in its queue, hidden by a
visibility timeout that is renewed, until it is acknowledged. What SNS cannot deliver to a group
goes to that group's dead letters. A topic that is bound to a queue needs no SNS.
See docs/backends/sqs.md.
"""

from unibus.driver import Adapter, Capabilities, Hints
from unibus_sqs import limits
from unibus_sqs.bindings import service
from unibus_sqs.settings import SqsOptions

__all__ = ["ADAPTER", "SqsOptions"]

ADAPTER = Adapter(
    name="sqs",
    transport="unibus_sqs.transport:SqsTransport",
    options=SqsOptions,
    requirement="unibus[sqs]",
    service=service,
    capabilities=Capabilities(
        max_message_bytes=limits.TOPIC_BYTES,
        early_messages=True,
        keys_aside="in place",
        max_retention=limits.MAX_RETENTION,
        max_lease=limits.MAX_VISIBILITY,
        existing_resources=True,
        # A call's requests go out side by side, so one round trip settles this many.
        max_batch=5 * limits.BATCH,
        min_batch=5 * limits.BATCH,
        linger=0.05,
        browsing_hides=True,
        count_lag=60,
    ),
    hints=Hints(
        reach="Check the region, and the endpoint if there is one.",
        login="Check the AWS credentials: variables, profile or role.",
        rights="Allow the action that the error names in the IAM policy.",
    ),
)
