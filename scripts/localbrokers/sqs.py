"""moto, an emulator of SQS and SNS. It keeps nothing over a restart."""

import os
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from .broker import PROBE_TIMEOUT, Broker, Command, Node
from .install import PROJECT, python_with
from .ports import HOST

REGION = "us-east-1"

AWS_ENV = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
}

_SERVER = PROJECT / "src/unibus/testing/containers/moto_server.py"
_QUICK = Path(__file__).with_name("quick_moto.py")


class Moto(Broker):
    name = "sqs"

    @property
    def url(self) -> str:
        return f"sqs://{REGION}?endpoint=http://{self._hosts}"

    @classmethod
    def _install(cls, version: str) -> Path:
        # The corrections fit only the version that the project pins.
        return python_with("moto[server]")

    def _configure(self, node: Node, extra: str) -> None:
        if extra:
            raise ValueError("sqs takes no config: moto has no configuration file")

    def _env(self, node: Node) -> Mapping[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        return inherited | AWS_ENV | {"MOTO_PORT": str(node.port)}

    def _command(self, node: Node) -> Command:
        # -P keeps the script's neighbours from shadowing any package.
        return [self._program, "-P", _QUICK, _SERVER, "-H", HOST, "-p", str(node.port)]

    def _probe(self, node: Node) -> bool:
        # moto loads a service on its first request, which takes seconds.
        return answers(node.port, "sqs", "ListQueues") and answers(node.port, "sns", "ListTopics")


def answers(port: int, service: str, action: str) -> bool:
    # An emulator reads the service from the credential's scope and checks no signature.
    credential = f"testing/20200101/{REGION}/{service}/aws4_request"
    headers = {
        "Authorization": f"AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders=, Signature=0",
        "Content-Type": "application/x-www-form-urlencoded",
    }
    with closing(HTTPConnection(HOST, port, timeout=PROBE_TIMEOUT)) as http:
        http.request("POST", "/", f"Action={action}", headers)
        return http.getresponse().status == 200
