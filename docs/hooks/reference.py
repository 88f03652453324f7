"""An MkDocs hook that fills in the reference pages from the code.

A line `<!-- generate: KIND ARGUMENT... -->` is replaced by what the function of that name returns.
"""

import importlib
import inspect
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import griffe
import numpy as np
import typer
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from ps_client import Client, Credentials, errors
from tests.support.servers import ServerProcess, free_port

ROOT = Path(__file__).parents[2]
# The prefix of each process's metrics, its heading, and the module that registers them.
METRIC_OWNERS = {
    "ps_server": ("Server", None),
    "ps_trainer": ("Trainer", "trainer_hooks.stream.metrics"),
    "ps_replica": ("Replica", "serving_hooks.replica.replica"),
    "ps_valkey": ("ps-valkey", "serving_hooks.valkey.cli"),
    "ps_backup": ("Backup watcher", "ps_client.backup.watcher"),
    "ps_mirror": ("Mirror", "ps_tools.mobility.watch"),
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    generators = {each.__name__: each for each in (api, fields, command, metrics)}

    def generate(marker: re.Match[str]) -> str:
        kind, *arguments = marker[1].split()
        return generators[kind](*arguments)

    return re.sub(r"^<!-- generate: (.*) -->$", generate, markdown, flags=re.MULTILINE)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ((" ".join(cell.replace("|", "\\|").split()) for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def api(package: str) -> str:
    """Each public name of a package, functions first, for mkdocstrings to expand."""
    module = importlib.import_module(package)

    def order(name: str) -> tuple[bool, bool, str]:
        value = getattr(module, name)
        return not inspect.isfunction(value), inspect.ismodule(value), name

    names = sorted(module.__all__, key=order)
    # `ps_client.errors` only re-exports, and mkdocstrings leaves imported members out.
    chosen = {"errors": [name for name in vars(errors) if name.endswith("Error")]}
    return "\n\n".join(
        f"::: {package}.{name}"
        + (f"\n    options:\n      members: {chosen[name]}" if name in chosen else "")
        for name in names
    )


def fields(path: str) -> str:
    """A dataclass whose fields are keyword arguments, as a definition list."""
    owner: Any = griffe.load(path, search_paths=[ROOT])
    return "\n\n".join(
        f"`{name}={field.value}`\n: {field.docstring.value if field.docstring else ''}"
        for name, field in owner.attributes.items()
        if not name.startswith("_")
    )


def command(module: str, name: str) -> str:
    """The Typer `app` of a module, with all its subcommands."""
    root: Any = typer.main.get_command(importlib.import_module(module).app)
    prefix = root.context_settings.get("auto_envvar_prefix")
    parts = [root.help, _parameter_table(root.params, prefix)]
    shared = {(each.name, each.help) for each in root.params}
    for words, leaf in _subcommands(root):
        own = [each for each in leaf.params if (each.name, each.help) not in shared]
        usage = " ".join([name, *words, *filter(None, map(_usage, own))])
        parts += [f"## {' '.join(words)}", f"```text\n{usage}\n```", leaf.help]
        parts += [_parameter_table(own, prefix)] if own else []
    return "\n\n".join(parts)


def _subcommands(group: Any, *words: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for word, each in sorted(getattr(group, "commands", {}).items()):
        if hasattr(each, "commands"):
            yield from _subcommands(each, *words, word)
        else:
            yield (*words, word), each


def _is_option(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _placeholder(parameter: Any) -> str:
    return str(parameter.metavar or ("VALUE" if _is_option(parameter) else parameter.name.upper()))


def _usage(parameter: Any) -> str:
    if _is_option(parameter):
        return f"{parameter.opts[0]} {_placeholder(parameter)}" if parameter.required else ""
    word = _placeholder(parameter).removesuffix("...") + "..." * (parameter.nargs < 0)
    return word if parameter.required else f"[{word}]"


def _parameter_table(parameters: Sequence[Any], variable_prefix: str | None) -> str:
    rows = []
    for each in parameters:
        spellings = each.opts + each.secondary_opts if _is_option(each) else [_placeholder(each)]
        meaning = [re.sub(r"(?<![\w`])--[a-z][a-z-]*", r"`\g<0>`", each.help or "")]
        if choices := _choices(each):
            meaning.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
        if each.default:
            meaning.append(f"Default: `{getattr(each.default, 'value', each.default)}`.")
        if variable_prefix and each.allow_from_autoenv:
            meaning.append(f"<br>`{variable_prefix}_{each.name.upper()}`")
        value = f" *{_placeholder(each)}*" if _is_option(each) and not each.is_flag else ""
        rows.append((", ".join(f"`{word}`" for word in spellings) + value, " ".join(meaning)))
    return _table(("Argument", "Meaning"), rows)


def _choices(parameter: Any) -> list[str]:
    """The values of a parameter that is declared as an enum."""
    kind = parameter.type_descriptor.annotation
    return [member.value for member in getattr(kind, "__members__", {}).values()]


def metrics() -> str:
    """Every metric, by process. It is no table, because the names would not fit on a phone."""
    for _, module in METRIC_OWNERS.values():
        if module:
            importlib.import_module(module)
    # A family without samples shows its labels only by this attribute.
    found = [(family, getattr(family, "_labelnames", ())) for family in REGISTRY.collect()]
    for family in text_string_to_metric_families(_scrape_a_server()):
        found.append((family, family.samples[0].labels if family.samples else ()))
    entries = defaultdict(list)
    for family, labels in found:
        name = family.name + "_total" * (family.type == "counter")
        by = f" By {', '.join(f'`{label}`' for label in labels)}." if labels else ""
        entries["_".join(name.split("_")[:2])].append(f"`{name}`\n: {family.documentation}{by}")
    return "\n\n".join(
        "\n\n".join([f"## {heading}", *sorted(entries[prefix])])
        for prefix, (heading, _) in METRIC_OWNERS.items()
    )


def _scrape_a_server() -> str:
    """The server describes its metrics only when scraped. A little work gives each a sample."""
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(Path(folder) / "data", "--metrics-port", port := free_port())
        try:
            with Client(server.start().address, "sample", credentials=Credentials()) as client:
                client.create_table("table", dim=1)
                with client.writer() as writer:
                    writer.put("table", [0], np.zeros((1, 1), np.float32), step=1)
                client.create_snapshot("sample")
                with suppress(errors.NotFoundError):
                    client.get("absent", [0])
            with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
                return str(answer.read().decode())
        finally:
            server.kill()
