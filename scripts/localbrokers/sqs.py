"""moto, an emulator of SQS and SNS. It keeps nothing over a restart."""

import os
import sys
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from .broker import PROBE_TIMEOUT, Broker, Command, Node
from .install import PROJECT, Unavailable, cache_dir, locked, run
from .ports import HOST

REGION = "us-east-1"

AWS_ENV = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
}

_SERVER = PROJECT / "src/unibus/testing/containers/moto_server.py"


def _python_with_moto() -> Path | None:
    # The corrections fit only the version that the project pins.
    if find_spec("moto") and find_spec("flask"):
        pin = f'"moto[server]=={version("moto")}"'
        if pin in (PROJECT / "pyproject.toml").read_text():
            return Path(sys.executable)
    venv = PROJECT / ".venv"
    return venv / "bin/python" if (venv / "bin/moto_server").exists() else None


class Moto(Broker):
    name = "sqs"

    @property
    def url(self) -> str:
        return f"sqs://{REGION}?endpoint=http://{self._hosts}"

    @classmethod
    def install(cls) -> Path:
        advice = "sqs: run `make setup`, which installs moto"
        with locked(cache_dir() / "setup.lock"):
            if _python_with_moto() is None:
                print("running `make setup` to install moto", file=sys.stderr)
                try:
                    run(["make", "-C", PROJECT, "setup"])
                except Unavailable as error:
                    raise Unavailable(f"{advice} ({error})") from error
        if (python := _python_with_moto()) is None:
            raise Unavailable(advice)
        return python

    def _configure(self, node: Node, extra: str) -> None:
        if extra:
            raise ValueError("sqs takes no config: moto has no configuration file")

    def _env(self, node: Node) -> Mapping[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        return inherited | AWS_ENV | {"MOTO_PORT": str(node.port)}

    def _command(self, node: Node) -> Command:
        # -P keeps the script's neighbours from shadowing any package.
        return [self._program, "-P", _SERVER, "-H", HOST, "-p", str(node.port)]

    def _probe(self, node: Node) -> bool:
        # moto loads a service on its first request, which takes seconds.
        return _answers(node, "sqs", "ListQueues") and _answers(node, "sns", "ListTopics")


def _answers(node: Node, service: str, action: str) -> bool:
    # moto reads the service from the credential's scope and checks no signature.
    credential = f"testing/20200101/{REGION}/{service}/aws4_request"
    headers = {
        "Authorization": f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders=, Signature=0",
        "Content-Type": "application/x-www-form-urlencoded",
    }
    with closing(HTTPConnection(HOST, node.port, timeout=PROBE_TIMEOUT)) as http:
        http.request("POST", "/", f"Action={action}", headers)
        return http.getresponse().status == 200
