"""Backends for tests.

A test that takes `url` runs on all seven backends, or on those that `@pytest.mark.backends(...)`
names. Each real broker starts once, in the one test process that runs that backend's tests.
"""

import contextlib
import gc
import os
import uuid
import zlib

import pytest

import localbrokers
from support import aws_limits, prerequisites
from support.prerequisites import required
from support.rig import Rig
from support.summary import BackendSummary

BACKENDS = ("memory", "sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
LONGEST_GROUPS = {"rabbitmq", "kafka", "nats", "sqs-0", "sqs-1", "sqs-2"}

os.environ.update(localbrokers.AWS_ENV)
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # The default URL is refused there.
for name in [name for name in os.environ if name.startswith("UNIBUS_")]:
    if not name.startswith(("UNIBUS_TEST_", "UNIBUS_BROKERS_")):
        del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only quick tests that need no broker")
    parser.addoption("--backend-summary", action="store_true", help="say what was tested")


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): run on these backends only")
    config.addinivalue_line("markers", "slow: needs no broker, but takes too long for --quick")
    prerequisites.quick = config.getoption("quick")
    if config.getoption("backend_summary"):
        config.pluginmanager.register(BackendSummary(BACKENDS))


def longest_first(item):
    """What is long and starts late leaves the other processes idle at the end."""
    if marker := item.get_closest_marker("xdist_group"):
        return 0 if marker.args[0] in LONGEST_GROUPS else 1
    return 2 if item.path.parent.name in ("chaos", "project") else 3


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=longest_first)
    if config.getoption("quick"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="--quick leaves out slow tests"))


def pytest_collection_finish():
    # A full collection that walks every module and test stops the event loop for a second or more.
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = marker.args if marker else BACKENDS
        # The emulator is quick to start, and its tests mostly wait, so three processes share them.
        shard = zlib.crc32(metafunc.definition.name.encode()) % 3
        groups = {name: f"sqs-{shard}" if name == "sqs" else name for name in names}
        params = [pytest.param(n, marks=pytest.mark.xdist_group(g)) for n, g in groups.items()]
        metafunc.parametrize("backend", params)


@pytest.fixture(scope="session")
def server():
    """`server(name)` is the URL of a shared broker or database. Leave it running and unharmed."""
    urls = {}
    with contextlib.ExitStack() as stack:

        def provide(name):
            if name not in urls:
                with required():
                    urls[name] = stack.enter_context(localbrokers.provide(name))
            return urls[name]

        yield provide


@pytest.fixture(scope="module")
def start_broker():
    """`start_broker(name, ...)` starts a private broker, for this module to configure or harm."""
    with contextlib.ExitStack() as stack:

        def start(name, **options):
            with required():
                return stack.enter_context(localbrokers.start(name, **options))

        yield start


@pytest.fixture
def url(backend, server, tmp_path):
    if backend == "memory":
        return f"memory://{uuid.uuid4().hex}"
    if backend == "sqlite":
        return f"sqlite:///{tmp_path}/bus.db"
    return server(backend)


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture
async def rig(url, namespace):
    async with Rig(url, namespace) as rig:
        yield rig


@pytest.fixture(autouse=True)
def _own_settings():
    """A command that runs in this process exports these for the application that it imports."""
    yield
    for name in ("UNIBUS_URL", "UNIBUS_NAMESPACE"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _aws_checker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        aws_limits.install(patch, tmp_path_factory.mktemp("aws") / "breaches")
        yield


@pytest.fixture(autouse=True)
def _within_aws_limits(_aws_checker):
    """Fail a test that made a request which moto accepts and AWS would refuse."""
    yield
    if breaches := aws_limits.breaches():
        pytest.fail("AWS would refuse:\n" + "\n".join(breaches[:10]), pytrace=False)
