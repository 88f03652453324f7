"""`models`, `retire` and `accept-loss`: commands about whole models."""

from dataclasses import asdict

from ps_client import Client, ModelInfo
from ps_client.snapshots import models
from ps_core.errors import NotFoundError
from ps_core.units import format_size
from ps_tools.cli import output
from ps_tools.cli.invocation import Invocation, Yes, confirm

_ROLES = {
    "mirror": "is a mirror",
    "arriving": "is being moved here",
    "leaving": "is being moved to ",
    "moved": "has moved to ",
}


def unknown_model(client: Client) -> NotFoundError:
    return NotFoundError(f"there is no model {client.model!r}; `ps-inspect models` lists them")


def no_models(client: Client) -> NotFoundError:
    return NotFoundError(f"the fleet at {client.address} has no models; check the address")


def list_models(invocation: Invocation) -> None:
    """List every model, with its step, its labels and the disk that it takes."""
    found = invocation.connect().models()
    headings = ["model", ">step", ">tables", ">snapshots", "labels", "last active (UTC)"]
    grid = output.grid([*headings, ">rows on disk", ">snapshots on disk"], map(_cells, found))
    invocation.answer(map(asdict, found), grid if found else "The fleet has no models.")
    for model in found:
        if model.role != "home" and not invocation.json:
            output.say(f"Model {model.name!r} {_ROLES[model.role]}{model.destination or ''}.")
        for shard in model.lost_shards:
            output.warn(f"shard {shard} has lost history of model {model.name!r}")


def _cells(model: ModelInfo) -> list[object]:
    return [
        model.name,
        model.progress.step,
        model.tables,
        model.snapshots,
        output.pairs(model.labels),
        output.utc(model.active_at) if model.active_at else None,
        format_size(model.row_bytes),
        format_size(model.snapshot_bytes),
    ]


def retire(invocation: Invocation, yes: Yes = False) -> None:
    """Delete a model with all its snapshots and labels. If cut short, run it again."""
    client = invocation.connect_for_long(stay=True)
    known = {model.name: model for model in client.models()}
    if (model := known.get(client.model)) is None:
        raise unknown_model(client)
    counts = (model.tables, "table"), (model.snapshots, "snapshot"), (len(model.labels), "label")
    contents = "{}, {} and {}".format(*(output.counted(*each) for each in counts))
    left = " left here by its move" * (model.role == "moved")
    confirm(f"Delete model {model.name!r}{left} for good, with {contents}?", yes, always=True)
    models.retire(client)
    done = f"Retired model {model.name!r}, with {contents}. Its trainers are fenced."
    invocation.answer(asdict(model), done)


def accept_loss(invocation: Invocation, yes: Yes = False) -> None:
    """Have a shard that has lost history serve the rows that it has, missing or old as they are."""
    client = invocation.connect_for_long()
    confirm(f"Serve model {client.model!r} without the rows that were lost?", yes, always=True)
    lost = models.accept_loss(client)
    accepted = [{"shard": shard, "tables": tables} for shard, tables in lost.items()]
    lines = [
        f"Shard {shard} now serves {output.counted(len(tables), 'table')} as it has them."
        for shard, tables in lost.items()
    ]
    none = f"No shard has lost history of model {client.model!r}."
    invocation.answer({"accepted": accepted}, *lines or [none])
