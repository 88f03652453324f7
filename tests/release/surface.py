"""Lists what users may rely on, one fact a line. Run as a module, it pins whatever is new."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer.main

from ps_core.v1 import data_pb2, service_pb2
from ps_server.v1 import store_pb2

PINNED = Path(__file__).with_name("surface.txt")
_PACKAGES = ("ps_client", "trainer_hooks", "serving_hooks")
_MORE_MODULES = {"ps_client.errors": "ps_core.errors", "ps_client.events": "ps_client.events"}
_COMMANDS = {
    "ps-server": "ps_server.process.cli",
    "ps-inspect": "ps_tools.cli.app",
    "ps-demo": "trainer_hooks.demo",
    "ps-valkey": "serving_hooks.valkey.cli",
}
_HANDED_OUT = {
    "trainer_hooks.reports.allocations": ["Allocations"],
    "trainer_hooks.base.kernels": ["KernelTable"],
    "trainer_hooks.reports.memory": ["MemoryReport", "MemoryUse"],
    "trainer_hooks.base.options": ["StreamOptions"],
    "trainer_hooks.base.part": ["Region"],
    "trainer_hooks.ssd.kvdb": ["StoredRows"],
    "trainer_hooks.stream.stats": ["StreamStats"],
    "trainer_hooks.stream.verify": ["Verification"],
}
"""Classes that no package exports, but whose instances users get."""
_CLOCK_METHODS = ("backward", "changing", "reading")
"""What a custom table may call on `Binding.clock`."""
_MADE_FOR_THE_USER = {
    *("Writer", "Subscription", "Replica", "Stream", "Binding", "KernelSpec", "Part"),
    *(name for names in _HANDED_OUT.values() for name in names),
}


def _arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name} requires ({', '.join(p for p in required if p != 'self')})"
    for position, parameter in enumerate(p for p in parameters if p.name != "self"):
        place = position if "POSITIONAL" in parameter.kind.name else "by name"
        yield f"{name} takes {parameter.name} {place}"


def _members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _arguments(name, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-3])
    elif inspect.isclass(value):
        if value.__name__ not in _MADE_FOR_THE_USER and inspect.isfunction(value.__init__):
            yield from _arguments(name, value.__init__)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        ours = [base for base in value.__mro__ if base.__module__.startswith(_PACKAGES)]
        for attribute in {attribute for base in (value, *ours) for attribute in vars(base)}:
            if not attribute.startswith("_"):
                yield from _members(f"{name}.{attribute}", getattr(value, attribute))


def _python():
    for package in _PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from _members(f"{package}.{name}", getattr(module, name))
    for module, names in _HANDED_OUT.items():
        for name in names:
            yield from _members(
                f"{module.split('.')[0]}.{name}", getattr(importlib.import_module(module), name)
            )
    clock = importlib.import_module("trainer_hooks.base.clock").StepClock
    for name in _CLOCK_METHODS:
        yield from _members(f"trainer_hooks.Binding.clock.{name}", getattr(clock, name))
    for public, real in _MORE_MODULES.items():
        for name, value in vars(importlib.import_module(real)).items():
            if inspect.isclass(value) and value.__module__ == real:
                yield from _members(f"{public}.{name}", value)


def _flags(name, command):
    yield name
    yield from (f"{name} {flag}" for parameter in command.params for flag in parameter.opts)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", subcommand)


def _commands():
    for name, module in _COMMANDS.items():
        values = vars(importlib.import_module(module)).values()
        app = next(value for value in values if isinstance(value, typer.Typer))
        yield from _flags(name, typer.main.get_command(app))


def _enums(enums):
    for enum in enums:
        yield from (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)


def _messages(messages):
    for message in messages:
        for field in message.fields:
            kind = getattr(field.message_type or field.enum_type, "name", f"type {field.type}")
            label = "repeated " if field.is_repeated else "optional " * field.has_presence
            yield f"{field.full_name} = {field.number}, {label}{kind}"
        yield from _enums(message.enum_types)
        yield from _messages(message.nested_types)


def _proto():
    for file in (data_pb2.DESCRIPTOR, service_pb2.DESCRIPTOR, store_pb2.DESCRIPTOR):
        yield from _enums(file.enum_types_by_name.values())
        yield from _messages(file.message_types_by_name.values())
        for service in file.services_by_name.values():
            for method in service.methods:
                request = "stream " * method.client_streaming + method.input_type.name
                response = "stream " * method.server_streaming + method.output_type.name
                yield f"{method.full_name}({request}) returns {response}"


def surface():
    return {*_python(), *_commands(), *_proto()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())))
