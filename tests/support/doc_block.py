"""The process that runs one block of the docs, and then gives its idle handlers a message."""

import ast
import asyncio
import builtins
import contextlib
import inspect
import json
import os
import socket
import sys
import types
import typing
import zlib
from pathlib import Path

import pydantic
import pytest

from unibus import Bus, Topic
from unibus.testing import BusTest

_REGISTRARS = {"subscribe", "respond", "on", "every"}
_TEXTS = {
    "date-time": "2025-01-01T12:00:00Z",
    "date": "2025-01-01",
    "time": "12:00:00",
    "duration": "PT1S",
    "uuid": "00000000-0000-4000-8000-000000000001",
    "uri": "https://example.com/",
    "email": "a@example.com",
}

entered, returned = set(), set()


def main(folder, file, code, send, output, outcome):
    with output.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    os.environ["UNIBUS_URL"] = "memory://"
    sys.path.insert(0, str(folder))
    sys.argv, sys.dont_write_bytecode = [file], True  # A later block may rewrite the file.
    sys.addaudithook(_stay_off_the_network)
    builtins.watch_handler = _watch
    Bus.run = lambda self, groups=None: None  # It would wait for a signal.

    tree, path = ast.parse(code), Path(file)
    defined = _watch_handlers(tree, file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(ast.unparse(tree))
    if any(getattr(node, "name", "").startswith("test_") for node in tree.body):
        options = ["-q", "-o", "asyncio_mode=auto", "-p", "no:cacheprovider", "-p", "no:xdist"]
        assert pytest.main([*options, file]) == 0, "Its tests failed."
        module = sys.modules[path.stem]
    else:
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(module).update(__file__=str(folder / file), __package__=".".join(path.parent.parts))
        exec(compile(path.read_text(), module.__file__, "exec"), vars(module))

    # A block that runs a handler itself may well mean it to fail.
    handled = set(entered)
    if send or not entered or not entered >= set(defined):
        asyncio.run(_drive(vars(module), send))
    outcome.write_text(json.dumps({"defined": defined, "handled": [*handled, *returned]}))


def _stay_off_the_network(event, arguments):
    connects = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
    if connects or event == "socket.getaddrinfo":
        where = arguments[1] if connects else arguments[0]
        os.write(2, f"It tried to reach {where}. Use Bus(), or leave the bus unopened.".encode())
        os._exit(1)  # An exception would be taken for an outage, and retried.


def _watch_handlers(tree, file):
    """Have each decorated handler report its calls. Returns their names."""
    names = []
    for node in ast.walk(tree):
        decorators = (getattr(each, "func", each) for each in getattr(node, "decorator_list", ()))
        if any(getattr(each, "attr", None) in _REGISTRARS for each in decorators):
            # With a digest, since a handler that is rewritten under its old name must run anew.
            names.append(f"{node.name} in {file}#{zlib.crc32(ast.unparse(node).encode())}")
            (watched,) = ast.parse(f"with watch_handler({names[-1]!r}): pass").body
            docstring = node.body[:1] if ast.get_docstring(node) else []
            watched.body, node.body = node.body, [*docstring, watched]
    return names


@contextlib.contextmanager
def _watch(name):
    entered.add(name)
    yield
    returned.add(name)


async def _drive(names, send):
    """Run the block's buses in memory, on its own messages or on samples, until they are idle."""
    buses = {value: None for value in names.values() if isinstance(value, Bus)}
    for bus in [bus for bus in buses if bus.subscriptions]:
        async with BusTest(bus) as test:
            if send:
                code = compile(send, "<send>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.isawaitable(sending := eval(code, names | {"bus": bus})):
                    await sending
            else:
                for subscription in bus.subscriptions:
                    await _send_samples(bus, subscription)
            await test.idle(30)
            dead = [entry.error for entry in await test.dead()]
            assert not dead, f"Valid messages became dead letters: {dead}"


async def _send_samples(bus, subscription):
    topic = subscription.topic
    definition = topic if isinstance(topic, Topic) else Topic(topic)
    model = subscription.model(definition)
    is_union = typing.get_origin(model) in (typing.Union, types.UnionType)
    for kind in typing.get_args(model) if is_union else [model or dict]:
        adapter = pydantic.TypeAdapter(kind)
        schema = adapter.json_schema()
        payload = adapter.validate_json(json.dumps(_sample(schema, schema.get("$defs", {}))))
        if subscription.responds:
            await bus.request(topic, payload)
        else:
            key = "key" if definition.ordered and definition.key is None else None
            await bus.publish(topic, payload, key=key)


def _sample(schema, definitions):
    """An unremarkable value that fits a JSON schema."""
    match schema:
        case {"examples": [value, *_]} | {"const": value} | {"enum": [value, *_]}:
            return value
        case {"$ref": reference}:
            return _sample(definitions[reference.rpartition("/")[2]], definitions)
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return _sample(first, definitions)
        case {"type": "object"}:
            fields = schema.get("required", ())
            return {name: _sample(schema["properties"][name], definitions) for name in fields}
        case {"type": "array"}:
            items = schema.get("prefixItems") or [schema.get("items", {})]
            return [_sample(item, definitions) for item in items]
        case {"type": "integer" | "number"}:
            return max(1, schema.get("minimum", 1), schema.get("exclusiveMinimum", 0) + 1)
        case {"type": "boolean"}:
            return True
        case {"type": "null"}:
            return None
    return _TEXTS.get(schema.get("format"), "a" * schema.get("minLength", 1))
