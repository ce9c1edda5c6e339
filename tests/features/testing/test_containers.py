"""What can be checked about containers without an engine. `make test-containers` runs them."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import localbrokers
from unibus.cli import contract as command
from unibus.cli import main
from unibus.testing import containers
from unibus.testing.containers import engine, moto_server
from unibus.testing.containers.images import RECIPES, choose_image

PROJECT = Path(__file__).parents[3]
UNIBUS = Path(sys.executable).with_name("unibus")


@pytest.fixture(autouse=True)
def engine_socket(monkeypatch):
    """Where the engine would be. No test here may find a real one, nor the user's overrides."""
    from testcontainers.core.config import testcontainers_config

    for name in [name for name in os.environ if name.startswith(("UNIBUS_TEST_", "DOCKER_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(testcontainers_config, "tc_properties", {})
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket.
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/engine")
        yield f"{folder}/engine"


@pytest.mark.slow
def test_with_no_engine_the_command_says_so_in_one_line(engine_socket):
    ran = subprocess.run(
        [UNIBUS, "contract", "--container", "all"], capture_output=True, text=True, timeout=120
    )
    assert (ran.returncode, ran.stdout) == (1, "")
    [line] = ran.stderr.splitlines()
    assert f"No container engine answers at unix://{engine_socket}" in line


def test_an_engine_that_never_answers_counts_as_none(engine_socket, monkeypatch):
    monkeypatch.setattr(engine, "PING_SECONDS", 0.1)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(engine_socket)
        silent.listen()
        with pytest.raises(containers.NoEngine, match="No container engine answers"):
            engine.require_engine()


@pytest.mark.parametrize("address", ["ssh://localhost", "tcp://engine.invalid:2375", "tcp://["])
def test_an_engine_elsewhere_is_refused_unasked(address, monkeypatch):
    monkeypatch.setattr("docker.DockerClient", lambda **_: pytest.fail("it was asked"))
    monkeypatch.setenv("DOCKER_HOST", address)
    with pytest.raises(containers.NoEngine, match="loopback only"):
        engine.require_engine()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "docker", None)
    with pytest.raises(containers.NoEngine, match='extra "testing"'):
        engine.require_engine()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--container redis", "Choose from rabbitmq, kafka, nats, sqs"),
        ("--container nats memory://", "not both"),
        ("--container all --image mine", "UNIBUS_TEST_<NAME>_IMAGE"),
        ("memory:// --keep", "need --container"),
    ],
)
def test_a_mistake_is_reported_before_any_engine_is_needed(arguments, message, capsys):
    assert main(["contract", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_an_image_comes_from_the_option_then_the_variable_then_the_default(monkeypatch):
    assert choose_image("nats") == containers.IMAGES["nats"]
    monkeypatch.setenv("UNIBUS_TEST_NATS_IMAGE", "variable")
    assert (choose_image("nats"), choose_image("nats", "option")) == ("variable", "option")
    assert choose_image("kafka") == containers.IMAGES["kafka"]


def test_the_users_aws_identity_stays_out_of_the_emulator(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "mine")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "mine")
    before = dict(os.environ)
    with command._aws_identity(RECIPES["sqs"].client_environment):
        assert "mine" not in os.environ.values()
        assert localbrokers.AWS_ENV.items() <= os.environ.items()
    assert dict(os.environ) == before


def test_one_container_that_fails_does_not_stop_the_rest(monkeypatch, capsys):
    def start(name, image, **_):
        if name == "kafka":
            raise containers.ContainerError("Cannot pull")
        return contextlib.nullcontext(containers.Container(name, image, name, {}, None))

    checked = []
    monkeypatch.setattr(command, "start", start)
    monkeypatch.setattr(command, "check", lambda options, url, about: checked.append(url) or True)
    held = command.check_containers(SimpleNamespace(as_json=True), ["all"], None, False)
    assert (held, checked) == (False, ["rabbitmq", "nats", "sqs", "postgres"])
    assert capsys.readouterr().err == "Error: Cannot pull\nFailed: kafka\n"


def source(url):
    return lambda name: contextlib.nullcontext(SimpleNamespace(url=url))


def provided(name):
    with localbrokers.provide(name) as url:
        return url


def test_provide_takes_a_url_then_a_container_then_a_process(monkeypatch, capfd):
    monkeypatch.setattr(localbrokers, "start", source("process"))
    assert (provided("nats"), capfd.readouterr()) == ("process", ("", ""))
    monkeypatch.setattr(containers, "start", source("container"))
    assert (provided("nats"), provided("redis")) == ("container", "process")
    monkeypatch.setenv("UNIBUS_TEST_SOURCE", "local")
    assert provided("nats") == "process"
    monkeypatch.setenv("UNIBUS_TEST_NATS_URL", "own")
    assert provided("nats") == "own"


def test_provide_can_insist_on_a_container(monkeypatch):
    monkeypatch.setenv("UNIBUS_TEST_SOURCE", "container")
    with pytest.raises(localbrokers.Unavailable, match="No container engine"):
        provided("nats")


def test_each_default_image_is_the_version_that_runs_locally():
    pins = tomllib.loads((PROJECT / "pyproject.toml").read_text())["dependency-groups"]["dev"]
    assert f"moto[server]=={moto_server.VERSION}" in pins
    assert dict(containers.IMAGES) == {
        "rabbitmq": f"rabbitmq:{localbrokers.rabbitmq.VERSION}",
        "kafka": f"apache/kafka:{localbrokers.kafka.VERSION}",
        "nats": f"nats:{localbrokers.nats.VERSION}",
        "sqs": f"motoserver/moto:{moto_server.VERSION}",
        "postgres": f"postgres:{localbrokers.postgres.VERSION}",
    }
    page = (PROJECT / "docs/contract.md").read_text()
    assert [image for image in containers.IMAGES.values() if f"`{image}`" not in page] == []


def test_the_corrections_refuse_another_moto(monkeypatch):
    monkeypatch.setattr("moto.__version__", "5.2.70")
    with pytest.raises(SystemExit, match=r"this is moto 5\.2\.70"):
        moto_server.main()


def test_compose_runs_each_broker_as_the_command_does():
    expected = {}
    for name, recipe in RECIPES.items():
        address = f"127.0.0.1:{recipe.port}"
        service = {
            "image": f"${{UNIBUS_TEST_{name.upper()}_IMAGE:-{recipe.image}}}",
            "ports": [f"{address}:{recipe.port}"],
            "environment": {k: v.format(address=address) for k, v in recipe.environment.items()},
            "entrypoint": list(recipe.entrypoint),
            "command": list(recipe.command),
            "volumes": [f"./{v.relative_to(PROJECT)}:{k}:ro" for k, v in recipe.files.items()],
        }
        expected[name] = {key: value for key, value in service.items() if value}
    assert yaml.safe_load((PROJECT / "compose.yaml").read_text())["services"] == expected


def test_the_workflow_checks_every_default_image_on_every_python():
    text = (PROJECT / ".github/workflows/test.yml").read_text()
    jobs = yaml.safe_load(text)["jobs"]
    assert jobs["contract"]["strategy"]["matrix"]["broker"] == list(containers.IMAGES)
    for job in jobs["contract"], jobs["test"]:
        assert job["strategy"]["matrix"]["python"] == ["3.11", "3.12", "3.13", "3.14"]
        assert "image" not in str(job).lower()
    assert "_IMAGE" not in text
