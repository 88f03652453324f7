"""Labels: names that point at a model's snapshots, each with its last promotions."""

import time

from ps_core import limits, names
from ps_core.errors import InvalidInputError
from ps_core.releases import recent_targets
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import epochs
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import Model

_HISTORY = 32


def labels_on(model: Model, snapshot: str) -> list[str]:
    labels = model.labels.values()
    return sorted(label.name for label in labels if label.history[-1].snapshot == snapshot)


def labels_lately_on(model: Model, snapshot: str) -> list[str]:
    return sorted(
        label.name
        for label in model.labels.values()
        if snapshot in recent_targets([each.snapshot for each in label.history])
    )


def promote(catalog: Catalog, request: rpc.PromoteRequest) -> Commit:
    if names.check_name(request.label, "label") == "latest":
        raise InvalidInputError("the label 'latest' moves by itself; promote to another")
    epochs.check(request.version, "a label's version")
    if max(len(request.author.encode()), len(request.message.encode())) > limits.NOTE_BYTES:
        raise InvalidInputError(
            f"a promotion's message may take {limits.NOTE_BYTES} bytes; shorten it"
        )
    catalog.model(request.model).check_writable(as_mirror=True)
    commit, labels = Commit(), catalog.model(request.model).labels
    history = list(labels.get(request.label, rpc.Label()).history)
    if request.label not in labels and len(labels) >= limits.LABELS:
        removed = [label for label in labels.values() if not label.history[-1].snapshot]
        if not removed:
            raise InvalidInputError(f"a model has at most {limits.LABELS} labels; remove one")
        oldest = min(removed, key=lambda label: label.history[-1].version)
        commit.removed.labels.add(model=request.model, label=oldest)
    version = request.version or max(epochs.now(), history[-1].version + 1 if history else 0)
    if not any((each.version, each.snapshot) == (version, request.snapshot) for each in history):
        history.append(
            rpc.Label.Promotion(
                snapshot=request.snapshot,
                version=version,
                time=time.time(),
                author=request.author,
                message=request.message,
                reverts=request.reverts,
            )
        )
        history.sort(key=lambda each: (each.version, each.snapshot))
        label = rpc.Label(name=request.label, history=history[-_HISTORY:])
        commit.stored.labels.add(model=request.model, label=label)
    return commit


def merge_promotions(commit: Commit, model: Model, given: rpc.Label) -> None:
    """Have the commit join the promotions of a label from elsewhere with those that are here."""
    known = model.labels.get(names.check_name(given.name, "label"), rpc.Label(name=given.name))
    by_key = {(each.version, each.snapshot): each for each in (*given.history, *known.history)}
    for version, _ in by_key:
        epochs.check(version, "a label's version")
    label = rpc.Label(name=given.name, history=[by_key[key] for key in sorted(by_key)[-_HISTORY:]])
    if label != known and given.name != "latest":
        commit.stored.labels.add(model=model.entry.name, label=label)
