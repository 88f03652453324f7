"""Parameters that FSDP2 or tensor parallelism spreads over ranks, as `DTensor`s."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ps_core.errors import InvalidInputError
from ps_core.torch_versions import private
from trainer_hooks.base.modules import is_embedding


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and needed to make one
    # Training may be halfway through that import, as when it builds its first optimizer.
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of any tensor."""
    held: torch.Tensor = private(tensor, "_local_tensor") if is_dtensor(tensor) else tensor
    return held.detach()


def fsdp_parameters(module: nn.Module) -> list[Any]:
    """FSDP2's records of the parameters that `fully_shard(module)` took."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not isinstance(module, getattr(fsdp, "FSDPModule", ())):
        return []
    state = private(module, "_get_fsdp_state")()
    groups = getattr(state, "_fsdp_param_groups", None) or [private(state, "_fsdp_param_group")]
    return [record for group in groups if group for record in private(group, "fsdp_params")]


def places_of(record: Any) -> list[tuple[nn.Module, str]]:
    """The modules, several if it is tied, in which FSDP2 puts a parameter, and its names there."""
    info = private(record, "_module_info")
    tied = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *tied]


def group_of(modules: Iterable[nn.Module], *, dense: bool) -> "dist.ProcessGroup | None":
    """The ranks of the largest mesh on which these modules have tables or, if `dense`, anything."""
    held: list[tuple[nn.Module, Any]] = []
    for module in modules:
        held += [(places_of(each)[0][0], each.sharded_param) for each in fsdp_parameters(module)]
        held += [(module, parameter) for parameter in module._parameters.values()]
    meshes = [
        tensor.device_mesh
        for owner, tensor in held
        if is_dtensor(tensor) and (dense or is_embedding(owner))
    ]
    if not meshes:
        return None
    mesh = max(meshes, key=lambda mesh: mesh.size())
    if mesh.size() != dist.get_world_size() and mesh.ndim > 1:
        raise InvalidInputError(
            f"this model lies on a mesh of shape {tuple(mesh.shape)}, which is not the whole job "
            "and has no process group of its own; give one with its ranks as `group`"
        )
    group: dist.ProcessGroup | None = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    return group


@dataclass(frozen=True)
class Share:
    """The box of a tensor that this rank holds."""

    global_shape: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    replica: bool
    """Another rank sends these same values."""

    @staticmethod
    def of(tensor: Any, key: str, group: "dist.ProcessGroup | None", replicated: bool) -> "Share":
        whole = tuple(tensor.shape)
        if not is_dtensor(tensor):
            return Share(whole, (0,) * len(whole), whole, replicated)
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        mesh, placements = tensor.device_mesh, tensor.placements
        if any(placement.is_partial() for placement in placements):
            raise InvalidInputError(
                f"{key!r} is a DTensor placed as {placements}, and no rank has the values of a "
                "partial sum; redistribute it, or attach with dense=False"
            )
        members = set(mesh.mesh.flatten().tolist())
        streaming = [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
        if not members <= set(streaming):
            raise InvalidInputError(
                f"{key!r} lies on ranks {sorted(members)[:30]}, but only ranks {streaming[:30]} "
                "stream it; give a `group` that has them all"
            )
        shape, offset = compute_local_shape_and_global_offset(whole, mesh, placements)
        positions = zip(placements, mesh.get_coordinate(), strict=True)
        copy = any(placement.is_replicate() and at for placement, at in positions)
        # A mesh without the first rank is one of several that hold the same, as under DDP.
        return Share(whole, tuple(offset), tuple(shape), copy or streaming[0] not in members)

    def flat_range(self, skip: int = 0) -> range | None:
        """Its places in the flattened dimensions from `skip` on, unless they have gaps."""
        whole, offset, shape = self.global_shape[skip:], self.offset[skip:], self.shape[skip:]
        first_long = next((d for d, size in enumerate(shape) if size > 1), len(shape))
        if shape[first_long + 1 :] != whole[first_long + 1 :]:
            return None
        start = sum(at * math.prod(whole[d + 1 :]) for d, at in enumerate(offset))
        return range(start, start + math.prod(shape))
