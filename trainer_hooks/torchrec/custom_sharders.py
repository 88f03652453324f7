"""Sharders and planning for collections in which some tables have custom kernels.

TorchRec's planner knows neither such kernels nor unbounded tables. So it is shown each one as a
fused table of the size that it has in memory, and the sharder puts the kernel back in the plan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.embedding import EmbeddingCollectionSharder, get_ec_index_dedup
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.types import ParameterSharding, ShardingEnv2D

from ps_core.errors import InvalidInputError, NotFoundError
from trainer_hooks.base.kernels import Kernel, registration_of
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.ssd import kernel as ssd
from trainer_hooks.ssd.bags import SSDEmbeddingBags
from trainer_hooks.torchrec.custom_collections import (
    BagCollection,
    KernelSharding,
    SequenceCollection,
    kernel_table,
    uniform_range,
)
from trainer_hooks.torchrec.custom_kernel import CUSTOM
from trainer_hooks.torchrec.sharded import kernels_of


def kernel_sharders(kernels: Mapping[str, Kernel], **options: Any) -> list[Any]:
    """Sharders for `EmbeddingBagCollection` and `EmbeddingCollection`, in that order.

    `kernels` marks tables by name; the rest are sharded as usual. `options`, such as
    `fused_params`, are those of TorchRec's own sharders.
    """
    for name, kernel in kernels.items():
        if not isinstance(kernel, Kernel):
            raise InvalidInputError(f"table {name!r} must be marked with a Kernel, not {kernel!r}")
        registration_of(kernel)
    return [_BagSharder(kernels, **options), _SequenceSharder(kernels, **options)]


def kernel_plan(
    model: torch.nn.Module,
    sharders: Sequence[Any],
    *,
    constraints: Mapping[str, Any] | None = None,
    group: "dist.ProcessGroup | None" = None,
    **options: Any,
) -> Any:
    """Run `EmbeddingShardingPlanner`, with its `options`, for sharders from `kernel_sharders`.

    Every rank of `group`, by default all, must call it. A marked table is row-wise unless its
    `constraints` allow table-wise or table-row-wise.
    """
    ours = [sharder for sharder in sharders if isinstance(sharder, _ShardsCustomKernels)]
    constraints = dict(constraints or {})
    unseen = {name for sharder in ours for name in sharder.kernels}
    topology = options.get("topology")
    device = topology.compute_device if topology else "cuda" if torch.cuda.is_available() else "cpu"
    for sharder in ours:
        for module in model.modules():
            for name in sharder.shardable_parameters(module) if sharder.takes(module) else ():
                unseen.discard(name)
                given = constraints.get(name) or ParameterConstraints()
                constraints[name] = sharder.constrain(name, given, device)
    if unseen:
        raise NotFoundError(
            f"table {min(unseen)!r} is marked for a kernel, but no collection in the model has it"
        )
    planner = EmbeddingShardingPlanner(constraints=constraints, **options)
    return planner.collective_plan(model, list(sharders), group)


class _ShardsCustomKernels:
    """A mixin for TorchRec's sharders."""

    module_type: Any
    fused_params: Any
    qcomm_codecs_registry: Any
    _collection: Any
    _custom_types: tuple[str, ...]
    _configs_method: str

    def __init__(self, kernels: Mapping[str, Kernel], **options: Any) -> None:
        super().__init__(**options)
        self.kernels = dict(kernels)

    def takes(self, module: torch.nn.Module) -> bool:
        return type(module) is self.module_type

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """On CPU, TorchRec offers no row-wise sharding of bags, though it works."""
        stock = self._stock_types(compute_device_type)
        return stock + [kind for kind in self._custom_types if kind not in stock]

    def shardable_parameters(self, module: Any) -> dict[str, torch.nn.Parameter]:
        parameters: dict[str, Any] = super().shardable_parameters(module)  # type: ignore[misc]
        for config in self._marked(module):
            kernel, whole = self.kernels[config.name], parameters[config.name]
            rows = registration_of(kernel).rows_in_memory(kernel_table(config, kernel))
            held = torch.empty(rows, config.embedding_dim, dtype=whole.dtype, device="meta")
            parameters[config.name] = torch.nn.Parameter(held)
            vars(parameters[config.name]).update(vars(whole))  # its optimizer, to be charged too
        return parameters

    def constrain(self, table: str, given: Any, device: str) -> Any:
        if table not in self.kernels:
            usual = [kind for kind in self._stock_types(device) if kind != "grid_shard"]
            return replace(given, sharding_types=given.sharding_types or usual)
        kinds = given.sharding_types or ["row_wise"]
        for kind in kinds:
            self._check_type(table, kind)
        return replace(given, sharding_types=kinds, compute_kernels=["fused"])

    def shard(
        self,
        module: Any,
        params: dict[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        marked = {config.name: self.kernels[config.name] for config in self._marked(module)}
        if not marked:
            return super().shard(module, params, env, device, module_fqn)  # type: ignore[misc]
        if isinstance(env, ShardingEnv2D):
            raise InvalidInputError("custom kernels do not support 2D sharding (DMPCollection)")
        for config in self._marked(module):
            _check_initial_values(config, marked[config.name])
        params = dict(params)
        for name, kernel in marked.items():
            self._check_type(name, params[name].sharding_type)
            planned = {f.name: getattr(params[name], f.name) for f in fields(ParameterSharding)}
            params[name] = KernelSharding(
                **planned | {"compute_kernel": CUSTOM.value}, kernel=kernel
            )
        sharded = self._collection(
            module,
            params,
            env,
            self.fused_params,
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            **self._options(),
        )
        if folders := [k.params["directory"] for k in marked.values() if k.name == ssd.NAME]:
            held = (kernel.emb_module for kernel in kernels_of(sharded))
            modules = [module for module in held if isinstance(module, SSDEmbeddingBags)]
            ssd.check_directories(modules, folders, module_fqn or "", Ranks(env.process_group))
        return sharded

    def _options(self) -> dict[str, Any]:
        return {}

    def _stock_types(self, device: str) -> list[str]:
        return list(super().sharding_types(device))  # type: ignore[misc]

    def _marked(self, module: Any) -> list[Any]:
        return [c for c in getattr(module, self._configs_method)() if c.name in self.kernels]

    def _check_type(self, table: str, kind: str) -> None:
        if kind not in self._custom_types:
            raise InvalidInputError(
                f"table {table!r} has a custom kernel, so it cannot be {kind}; use one of "
                f"{', '.join(self._custom_types)}, or plan with trainer_hooks.kernel_plan()"
            )


def _check_initial_values(config: Any, kernel: Kernel) -> None:
    if kernel.name == ssd.NAME and not ("init_range" in kernel.params or uniform_range(config)):
        raise InvalidInputError(
            f"table {config.name!r} has an init_fn, but the new rows of an SSD-backed table are "
            "uniform; remove it, or give the Kernel an init_range to use instead"
        )


class _BagSharder(_ShardsCustomKernels, EmbeddingBagCollectionSharder):  # type: ignore[misc]
    _collection = BagCollection
    _custom_types = ("table_wise", "row_wise", "table_row_wise")
    _configs_method = "embedding_bag_configs"

    def _options(self) -> dict[str, Any]:
        return {"sharded_module_order_overwrite": self._sharded_module_order_overwrite}


class _SequenceSharder(_ShardsCustomKernels, EmbeddingCollectionSharder):  # type: ignore[misc]
    _collection = SequenceCollection
    _custom_types = ("table_wise", "row_wise")
    _configs_method = "embedding_configs"

    def _options(self) -> dict[str, Any]:
        if get_ec_index_dedup():
            raise InvalidInputError("index dedup needs bounded ids; turn it off for custom kernels")
        return {}
