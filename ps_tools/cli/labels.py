"""`promote`, `unlabel` and `labels`: which snapshot is approved, and who serves which."""

from collections import defaultdict
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from ps_client import Client, LabelInfo
from ps_client.snapshots.history import LATEST, History, history_of
from ps_client.snapshots.labels import promote_previous
from ps_core.errors import InvalidInputError
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Yes, confirm
from ps_tools.cli.states import PRODUCTION

_SHOWN_PROMOTIONS = 5


def promote(
    invocation: Invocation,
    snapshot: Annotated[
        str | None, Argument(metavar="SNAPSHOT", help="A snapshot, or a label such as latest.")
    ] = None,
    label: Annotated[str, Option("--label", metavar="LABEL", help="What to move.")] = PRODUCTION,
    previous: Annotated[bool, Option("--previous", help="Go back one release.")] = False,
    message: Annotated[str, Option("--message", "-m", help="Why, for the label's history.")] = "",
) -> None:
    """Point a label at a snapshot, newer or older. Its followers switch to that."""
    if previous == (snapshot is not None):
        raise InvalidInputError("give either a snapshot to promote, or --previous")
    client = invocation.connect_for_long()
    if snapshot is None:
        moved = promote_previous(client, label, message)
    else:
        moved = client.promote(snapshot, label, message=message)
    if invocation.json:
        output.show_json(asdict(moved))
        return
    found = next((each for each in client.snapshots() if each.name == moved.snapshot), None)
    step = f", which is {output.step_phrase(found.progress)}" if found else ""
    output.say(f"Label {label!r} points at snapshot {moved.snapshot!r}{step}.")
    before = moved.history[-2].snapshot if len(moved.history) > 1 else None
    if before and before != moved.snapshot:
        output.say(f"It pointed at {before!r}.")


def unlabel(
    invocation: Invocation, label: Annotated[str, Argument(metavar="LABEL")], yes: Yes = False
) -> None:
    """Remove a label, so that its snapshot can be deleted. Followers keep what they have."""
    client = invocation.connect_for_long()
    confirm(f"Remove label {label!r} of model {client.model!r}?", yes)
    client.remove_label(label)
    invocation.answer({"removed": label}, f"Removed label {label!r}.")


def list_labels(
    invocation: Invocation,
    label: Annotated[
        str | None, Argument(metavar="LABEL", help="Only this one, with all its history.")
    ] = None,
) -> None:
    """Show each label's history, and which follower serves which snapshot."""
    client = invocation.connect()
    listing = history_of(client)
    labels = list(listing.labels.values()) if label is None else [listing.label(label)]
    followers = _followers(client)
    rows = (row for each in labels for row in _history(listing, each, in_full=label is not None))
    headings = ["label", "snapshot", ">step", "since (UTC)", "status", "by", "message"]
    none = f"Model {client.model!r} has no labels, and no snapshot that is at one step."
    shown = [output.grid(headings, rows) if labels else none]
    if followers:
        headings = ["follower", "snapshot", "labels", "status"]
        shown += ["", output.grid(headings, (_follower_cells(listing, f) for f in followers))]
    invocation.answer({"labels": list(map(asdict, labels)), "followers": followers}, *shown)


def _history(listing: History, label: LabelInfo, *, in_full: bool) -> list[list[object]]:
    """Newest first."""
    count = len(label.history) if in_full else 1 if label.name == LATEST else _SHOWN_PROMOTIONS
    rows: list[list[object]] = []
    for promotion in reversed(label.history[-count:]):
        found = listing.snapshots.get(promotion.snapshot or "")
        if not rows:
            status = "current" if found and found.complete else "current, but some shards lack it"
        elif promotion.snapshot is None:
            status = "label removed"
        else:
            status = "earlier" if found else "earlier, and deleted"
        step = found.progress.step if found else None
        about = promotion.author or None, promotion.message or None
        since = output.utc(promotion.time)
        rows.append([label.name, promotion.snapshot, step, since, status, *about])
    return rows


def _followers(client: Client) -> list[dict[str, Any]]:
    """One entry for each name and snapshot. In a switch, a follower is subscribed to two."""
    shards = client.stats()
    arrived: dict[tuple[str, str], set[int]] = defaultdict(set)
    for shard in shards:
        for follower in shard["followers"]:
            name = follower["name"] or follower["peer"].rpartition(":")[0]
            there = arrived[name, follower["snapshot"]]
            if not follower["copying"]:
                there.add(shard["shard"])
    return [
        {"name": name, "snapshot": snapshot or None, "arrived": len(there) == len(shards)}
        for (name, snapshot), there in sorted(arrived.items())
    ]


def _follower_cells(listing: History, follower: dict[str, Any]) -> list[object]:
    if (snapshot := follower["snapshot"]) is None:
        return [follower["name"], None, None, "live" if follower["arrived"] else "copying"]
    labels = listing.labels_on(snapshot)
    return [follower["name"], snapshot, labels, "serving" if follower["arrived"] else "fetching"]
