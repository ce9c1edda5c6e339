import pytest

from sqs.fault_proxy import FaultProxy
from sqs.support import Plain


@pytest.fixture
def proxy(url):
    with FaultProxy(url) as proxy:
        yield proxy


@pytest.fixture
def plain(url, namespace):
    return Plain(url, namespace)
