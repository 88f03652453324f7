"""Which of a model's promotions can be handed to shards that have only some of its snapshots."""

from collections.abc import Container, Mapping, Sequence

from ps_core.v1 import service_pb2 as rpc


def servable(
    promotions: Mapping[str, Sequence[rpc.Label.Promotion]], snapshots: Container[str]
) -> list[rpc.Label]:
    """Each label up to its last promotion that removed it, or that names one of the snapshots."""
    labels = []
    for name, known in promotions.items():
        history = list(known)
        while history and history[-1].snapshot and history[-1].snapshot not in snapshots:
            history.pop()
        if history:
            labels.append(rpc.Label(name=name, history=history))
    return labels
