"""Where a URL and its secrets come from."""

import pytest
from pydantic import AmqpDsn, NatsDsn, SecretStr

from unibus import Bus, ConfigError, Dedup
from unibus.bus import engine_of
from unibus.testing import BusTest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("password", ["20481632", "1e5", "1.50", "true", "null", "007", "[x"])
def test_a_password_in_a_variable_is_text(monkeypatch, password):
    monkeypatch.setenv("UNIBUS_OPTIONS__KAFKA__PASSWORD", password)
    options = engine_of(Bus("kafka://user@127.0.0.1:1")).backend.config.options
    assert options.password.get_secret_value() == password


def test_an_account_is_text_in_a_variable_and_in_the_file(folder, monkeypatch):
    (folder / "unibus.toml").write_text("[options.sqs]\naccount = 123456789012")
    assert engine_of(Bus("sqs://us-east-1")).backend.config.options.account == "123456789012"
    monkeypatch.setenv("UNIBUS_OPTIONS__SQS__ACCOUNT", "210987654321")
    assert engine_of(Bus("sqs://us-east-1")).backend.config.options.account == "210987654321"


@pytest.mark.parametrize(
    "url", [SecretStr("amqp://u:p@h\n"), [SecretStr("amqp://u:p@h")], AmqpDsn("amqp://u:p@h")]
)
def test_a_url_may_be_a_secret_or_one_of_pydantics(url):
    assert engine_of(Bus(url)).backend.config.url.password == "p"
    assert Bus(NatsDsn("nats://a:1,b:2")).url == "nats://a:1,b:2"
    assert "redis://h" in repr(Dedup(SecretStr("redis://:p@h")))


def test_the_order_of_the_sources(folder, monkeypatch):
    (folder / "unibus.toml").write_text('url = "memory://toml"\nnamespace = "toml"\ngrace = 3')
    (folder / ".env").write_text("UNIBUS_URL=memory://env\nUNIBUS_GRACE=4\nUNIBUS_OTHER=1\nA=1")
    assert (Bus().url, Bus().namespace) == ("memory://env", "toml")
    (folder / "url").write_text("memory://file")
    monkeypatch.setenv("UNIBUS_URL_FILE", "url")
    assert (Bus().url, engine_of(Bus()).settings.grace) == ("memory://file", 4)
    (folder / "url").unlink()
    assert Bus("memory://argument").url == "memory://argument"
    monkeypatch.setenv("UNIBUS_URL", "memory://variable")
    assert Bus().url == "memory://variable"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line", ["UNIBUS_URL=%s", 'export UNIBUS_URL = "%s"  # ours'])
def test_dotenv_is_read_however_it_was_saved(folder, encoding, line):
    (folder / ".env").write_bytes(f"{line % 'memory://a'}\r\n# Zoë's\r\n".encode(encoding))
    assert Bus().url == "memory://a"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_url_file_is_read_however_it_was_saved(folder, encoding):
    (folder / "url").write_bytes('"memory://a" \r\n\r\n# old\r\nmemory://b\r\n'.encode(encoding))
    (folder / ".env").write_text("UNIBUS_URL_FILE=url")
    assert engine_of(Bus()).settings.urls == ["memory://a", "memory://b"]


@pytest.mark.parametrize(
    ("dotenv", "said"),
    [
        (b'UNIBUS_URL="amqp://u:hunter2@h', "UNIBUS_URL in .env"),
        (b"UNIBUS_URL: amqp://u:hunter2@h", "UNIBUS_URL in .env"),
        (b"UNIBUS_URL=amqp://u:hunter2\xe9@h", "UTF-8"),
        (b"UNIBUS_GRACE=soon", "UNIBUS_GRACE in .env"),
        (b"UNIBUS_URL_FILE=amqp://u:hunter2@h", "Cannot read UNIBUS_URL_FILE"),
        (b"UNIBUS_URL_FILE=empty", "only URLs"),
    ],
)
def test_a_url_that_cannot_be_read_never_becomes_sqlite(folder, dotenv, said):
    (folder / "empty").touch()
    (folder / ".env").write_bytes(dotenv)
    with pytest.raises(ConfigError, match=said) as caught:
        Bus()
    assert "hunter2" not in str(caught.value)


def test_a_virtual_environment_may_be_called_dotenv(folder):
    (folder / ".env").mkdir()
    assert Bus().backend == "sqlite"


@pytest.mark.parametrize(
    "variable",
    [
        "KUBERNETES_SERVICE_HOST",
        "ECS_CONTAINER_METADATA_URI_V4",
        "AWS_LAMBDA_FUNCTION_NAME",
        "K_SERVICE",
        "CLOUD_RUN_JOB",
        "DYNO",
    ],
)
async def test_no_url_is_an_error_where_the_disk_does_not_last(folder, monkeypatch, variable):
    monkeypatch.setenv(variable, "x")
    with pytest.raises(ConfigError, match="does not last"):
        async with Bus():
            pass
    async with BusTest(Bus()):
        assert not (folder / ".unibus").exists()
    async with Bus(require_url=False):
        assert (folder / ".unibus").exists()
