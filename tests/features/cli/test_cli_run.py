import asyncio
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import localbrokers
from support.waiting import until_sync
from unibus import Health
from unibus.cli import COMMANDS
from unibus.cli.worker import probes

APP = """
    import logging, os, pathlib, time
    from unibus import Bus, Message, Retry, Topic

    bus = Bus()
    orders = Topic("orders")
    receipts = Topic("receipts", ordered=True)

    @bus.subscribe(orders, group="billing", retry=Retry(attempts=1))
    def bill(message: Message[str]):
        logging.getLogger(__name__).info("billing %s", message.payload)
        while message.payload == "slow" and not pathlib.Path("go").exists():
            time.sleep(0.05)
        if "fail" in message.payload:
            raise ValueError(message.payload)
        print("billed", message.payload, flush=True)

    @bus.subscribe(orders, group="audit")
    async def audit(order):
        print("audited", flush=True)
"""
HEALTH = "--health-host", "127.0.0.1", "--health-port", 0


@pytest.fixture(autouse=True)
def app(write):
    write("app.py", APP)


def probe(worker, path):
    port = int(re.search(r"127\.0\.0\.1:(\d+)/livez", worker.err)[1])
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, json.load(response)["reasons"]
    finally:
        connection.close()


def test_a_worker_runs_its_group_logs_safely_and_drains_on_sigterm(unibus, spawn, folder):
    worker = spawn("run", "app:bus", "--group", "billing", *HEALTH)
    worker.says("orders -> billing: bill")
    assert "Running on sqlite" in worker.err and "audit" not in worker.err
    assert [probe(worker, path)[0] for path in ("/livez", "/readyz", "/")] == [200, 200, 404]

    unibus("publish", "orders", json.dumps("fail \x1b[2J\x9b\r\nforged"), "--id", "\x1b]0;x\x07")
    worker.says("is dead-lettered")
    assert all(x.isprintable() and not x.startswith("forged") for x in worker.err.split("\n"))

    unibus("publish", "orders", '"slow"')
    worker.says("billing slow")
    worker.terminate()
    until_sync(lambda: probe(worker, "/readyz") == (503, {"worker": "It is stopping."}))
    assert probe(worker, "/livez") == (200, {})
    (folder / "go").touch()
    assert (worker.wait(60), worker.out) == (0, "billed slow\n")
    assert unibus("stats", "orders", "audit", "--json").records[0]["ready"] == 2


@pytest.mark.backends("nats")
def test_an_outage_fails_readiness_and_not_liveness(url, spawn):
    with localbrokers.Proxy(int(re.search(r":(\d+)", url)[1])) as proxy:
        worker = spawn("run", "app:bus", "--url", f"nats://127.0.0.1:{proxy.port}", *HEALTH)
        worker.says("Running on nats")
        proxy.refuse()
        proxy.cut()
        until_sync(lambda: "connection" in probe(worker, "/readyz")[1])
        assert probe(worker, "/livez") == (200, {})
        proxy.accept()
        until_sync(lambda: probe(worker, "/readyz") == (200, {}))
        worker.send_signal(signal.SIGINT)
        assert worker.wait(60) == 0


def test_a_health_port_in_use_is_a_short_error(unibus):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}" in unibus("run", "app:bus", *HEALTH[:3], port).error


def test_reload_follows_edits_and_outlives_a_broken_one(unibus, spawn, write):
    worker = spawn("run", "app:bus", "--reload", "--group", "billing")
    worker.says("Running on")
    write("app.py", "def (")
    worker.says("Waiting for an edit")
    assert "SyntaxError" in worker.err
    write("app.py", APP.replace("billed", "charged"))
    unibus("publish", "orders", '"once"')
    worker.says("charged once")
    assert worker.stop() == 0
    for pid in re.findall(r"pid (\d+)", worker.err):
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_reload_without_its_library_says_what_to_install(unibus, monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    assert "unibus[reload]" in unibus("run", "app:bus", "--reload").error


async def test_a_warning_is_in_the_probe_and_does_not_fail_it():
    async def check(path):
        return Health(warnings={"orders/billing": "A key is stuck."})

    listener = socket.create_server(("127.0.0.1", 0))
    async with probes.serving(check, listener):
        assert await probes.ask(listener.getsockname(), "/readyz") == await check("/readyz")
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET /readyz HTTP/1.1\r\n\r\n")
        head, body = (await reader.read()).split(b"\r\n\r\n")
        writer.close()
    assert head.startswith(b"HTTP/1.1 200") and json.loads(body) == {
        "ok": True,
        "reasons": {},
        "warnings": {"orders/billing": "A key is stuck."},
    }


def test_options_win_over_the_application_and_are_set_before_its_import(unibus, write, monkeypatch):
    monkeypatch.delenv("UNIBUS_URL")
    source = APP.replace("Bus()", 'Bus("memory://own", namespace="own"); Bus(require_url=True)')
    write("app.py", source + '\n    print("chatter", os.environ["UNIBUS_NAMESPACE"])')
    where = "--url", "sqlite:///given.db", "--namespace", "given"
    result = unibus("declare", "app:bus", "--json", *where)
    assert result.records == [
        {"topic": "orders", "groups": ["billing", "audit"]},
        {"topic": "receipts", "groups": []},
    ]
    assert result.err == "chatter given\n"
    assert unibus("stats", "orders", "audit", *where).status == 0


@pytest.mark.parametrize(
    "reference",
    [
        "app",
        "app.py:bus",
        "shop.main:bus",
        "shop/main.py",
        "shop.main:create",
        "shop.main:create()",
    ],
)
def test_an_application_is_found_by_module_or_path(unibus, write, reference):
    write("shop/__init__.py", "")
    write("shop/handlers.py", APP)
    write("shop/main.py", "from .handlers import bus\ndef create(): return bus")
    assert "orders: billing, audit" in unibus("declare", reference).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ap:bus", 'no module "ap"'),
        ("shop.app:bus", 'no module "shop.app"'),
        ("app:buss", "Did you mean app:bus?"),
        ("app:orders", "is a Topic, not a Bus"),
        ("app:", "MODULE:NAME"),
        (".app:bus", "not the name of a module"),
        ("app:bus --group biling", 'Did you mean "billing"?'),
        ("app:bus --url nope://", "app.py, line 5"),
        ("idle:bus", "no handlers"),
        ("idle:nothing", "returned a NoneType, not a Bus"),
        ("idle:needy", "needs arguments"),
        ("idle:later", "is async"),
        ("idle:wrong", "idle.py, line 6"),
        ("app:bus --reload --workers 2", "one worker"),
    ],
)
def test_a_wrong_application_is_a_short_error(unibus, write, arguments, cause):
    factories = "def nothing(): ...\ndef needy(url): ...\nasync def later(): ...\n"
    wrong = "def wrong(): unibus.Bus('nope://')"
    write("idle.py", f"import unibus\nbus = unibus.Bus()\n{factories}{wrong}")
    assert cause in unibus("run", *arguments.split()).error


def test_an_exception_in_the_application_keeps_its_traceback(unibus, write):
    write("app.py", "\nimport not_installed")
    result = unibus("run", "app:bus")
    assert result.status == 1
    assert 'app.py", line 2' in result.err and "No module named 'not_installed'" in result.err


def test_declare_provisions_for_an_application_that_may_not(unibus, write):
    write("app.py", APP.replace("Bus()", "Bus(provision=False)"))
    assert "unibus declare" in unibus("run", "app:bus").error
    assert "Declared 2 topics and 2 groups" in unibus("declare", "app:bus").out
    assert len(unibus("stats", "--app", "app:bus", "--json").records) == 2
    assert "is ordered" in unibus("publish", "receipts", "1").error


@pytest.mark.parametrize("scheme", ["sqlite", "amqp", "kafka", "nats", "sqs"])
def test_a_plan_lists_resources_and_connects_to_nothing(unibus, folder, scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        special = {"sqlite": "/bus.db", "sqs": f"us-east-1?endpoint=http://{address}"}
        url = f"{scheme}://{special.get(scheme, address)}"
        rows = unibus("declare", "app:bus", "--plan", "--json", "--url", url).records
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    owners = {(row["topic"], row["group"]) for row in rows if row["kind"] and row["name"]}
    assert owners == {
        ("orders", None),
        ("orders", "billing"),
        ("orders", "audit"),
        ("receipts", None),
        (None, None),  # The shared state.
    }
    assert not (folder / "bus.db").exists()


def test_a_command_imports_neither_rich_nor_the_other_commands(billing):
    script = "import sys; from unibus.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "stats", "orders", "billing"]
    words = set(subprocess.check_output(command, text=True).split())
    assert "READY" in words
    assert not words & {"rich.console", "unibus.cli.dlq", "unibus.testing", "boto3", "aiokafka"}


def test_a_worker_imports_no_other_command_and_no_operation():
    script = "import sys, unibus.cli.worker.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = r"rich|unibus\.(_engine\.multi|_admin\.(?!application)|cli\.(groups|messages|dlq))"
    assert [name for name in modules if re.match(unwanted, name)] == []


def test_help_names_every_command(unibus):
    assert set(COMMANDS) <= set(unibus().out.split())
    assert "redrive" in unibus("dlq").out
    assert "stat" in unibus("stat").error


FACTORY = """
    import asyncio, logging, os, pathlib, signal, time, warnings
    from pydantic import SecretStr
    from unibus import Bus, Retry

    def create():
        bus = Bus()
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"user signal\\n"))

        @bus.subscribe("orders", group="billing", retry=Retry(2, delay=0.01))
        async def bill(order: str):
            extra = {"card": SecretStr("hidden"), "api_key": "hidden", "ratio": float("nan")}
            logging.getLogger(__name__).info("billing\\n\\x1b", extra=extra)
            while order == "slow" and not pathlib.Path("go").exists():
                await asyncio.sleep(0.05)
            if order.startswith("private"):
                warnings.warn("odd")
                raise ValueError("declined")
            print("billed", order, flush=True)

        return bus
"""


def pids(supervisor):
    return [int(pid) for pid in re.findall(r"pid (\d+)", supervisor.err)]


def alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.fixture
def supervisor(spawn, write):
    write("app.py", FACTORY)
    supervisor = spawn("run", "app:create", "--workers", 2, *HEALTH)
    supervisor.says("Running on", times=2)
    until_sync(lambda: probe(supervisor, "/readyz") == (200, {}))
    return supervisor


@pytest.mark.slow
def test_workers_are_restarted_probed_signalled_and_drained(supervisor, unibus, folder):
    first, second = pids(supervisor)
    os.kill(second, signal.SIGSTOP)
    try:
        status, reasons = probe(supervisor, "/livez")
    finally:
        os.kill(second, signal.SIGKILL)
    assert (status, list(reasons)) == (503, ["worker 2: process"])
    supervisor.says("Worker 2 was killed by signal 9. Restarting it in 0.5 s.")
    assert probe(supervisor, "/livez") == (200, {})
    supervisor.says("Running on", times=3)
    os.kill(pids(supervisor)[-1], signal.SIGKILL)
    until_sync(lambda: "worker 2: process" in probe(supervisor, "/readyz")[1])
    supervisor.says("Restarting it in 1 s.")
    until_sync(lambda: probe(supervisor, "/readyz") == (200, {}))
    supervisor.send_signal(signal.SIGUSR1)
    supervisor.says("user signal", times=2)

    unibus("publish", "orders", '"slow"')
    supervisor.says("app: billing")
    for pid in (supervisor.pid, first, pids(supervisor)[-1]):  # As systemd does.
        os.kill(pid, signal.SIGTERM)
    until_sync(lambda: probe(supervisor, "/readyz") == (503, {"worker": "It is stopping."}))
    (folder / "go").touch()
    assert supervisor.wait(60) == 0 and "billed slow" in supervisor.out
    assert not any(map(alive, pids(supervisor)))


@pytest.mark.slow
def test_the_workers_of_a_killed_supervisor_drain_and_exit(supervisor, unibus, folder):
    unibus("publish", "orders", '"slow"')
    supervisor.says("app: billing")
    supervisor.kill()
    until_sync(lambda: sum(map(alive, pids(supervisor))) == 1)
    (folder / "go").touch()
    until_sync(lambda: not any(map(alive, pids(supervisor))))
    assert "billed slow" in supervisor.out


@pytest.mark.slow
def test_a_second_signal_cancels_the_workers_handlers(spawn, write, unibus, monkeypatch):
    monkeypatch.setenv("UNIBUS_GRACE", "600")
    write("app.py", FACTORY)
    supervisor = spawn("run", "app:create", "--workers", 1)
    supervisor.says("Running on")
    unibus("publish", "orders", '"slow"')
    supervisor.says("app: billing")
    supervisor.terminate()
    supervisor.says("Stopping.")
    assert supervisor.stop() == 0 and "billed" not in supervisor.out


@pytest.mark.slow
def test_workers_that_cannot_start_say_so_once_and_in_json(spawn, write):
    write("app.py", "import not_installed")
    supervisor = spawn("run", "app:bus", "--workers", 3, "--log-format", "json")
    assert supervisor.wait(60) == 1
    (record,) = map(json.loads, supervisor.err.splitlines())
    assert record["level"] == "ERROR" and "not_installed" in record["message"]


@pytest.mark.slow
@pytest.mark.parametrize("set_up", ["", "logging.basicConfig(level='INFO')"])
def test_json_logs_have_fields_tracebacks_and_trace_ids_and_no_secret(spawn, write, unibus, set_up):
    tracing = "from opentelemetry import trace; import opentelemetry.sdk.trace as sdk"
    provider = "trace.set_tracer_provider(sdk.TracerProvider())"
    write("app.py", "\n    ".join([FACTORY, tracing, provider, set_up]))
    worker = spawn("run", "app:create", "--log-format", "json", *HEALTH)
    worker.says("Running on")
    unibus("publish", "orders", '"private order"', "--key", "7")
    worker.says("is dead-lettered")
    assert worker.stop() == 0
    records = [json.loads(line) for line in worker.err.splitlines()]
    assert "hidden" not in worker.err and "private order" not in worker.err
    own = next(record for record in records if record["logger"] == "app")
    assert (own["message"], own["ratio"], own["pid"]) == ("billing\n\x1b", "nan", worker.pid)
    assert any(record["logger"] == "py.warnings" for record in records)
    failures = [record for record in records if "traceback" in record]
    assert [(r["level"], r["attempt"], r["key"]) for r in failures] == [
        ("WARNING", 1, "7"),
        ("ERROR", 2, "7"),
    ]
    for record in failures:
        assert "in bill" in record["traceback"] and record["trace_id"] == own["trace_id"]


@pytest.mark.slow
def test_workers_get_the_sdk_of_opentelemetry_instrument(write, monkeypatch):
    for signals in ("TRACES", "METRICS", "LOGS"):
        monkeypatch.setenv(f"OTEL_{signals}_EXPORTER", "none")
    provider = "type(trace.get_tracer_provider()).__module__"
    write("app.py", f"from opentelemetry import trace\nraise SystemExit({provider})")
    instrument = Path(sys.executable).with_name("opentelemetry-instrument")
    command = [instrument, sys.executable, "-m", "unibus", "run", "app:bus", "--workers", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert "opentelemetry.sdk.trace" in result.stderr.splitlines()
