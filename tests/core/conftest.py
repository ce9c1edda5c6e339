import uuid

import pytest

from unibus import Bus


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def bus(memory_url):
    return Bus(memory_url)
