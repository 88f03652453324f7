"""TorchRec's sharded collections, extended to tables with custom kernels and unbounded ids."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ParameterSharding, ShardingType
from torchrec.modules.embedding_configs import data_type_to_dtype, pooling_type_to_pooling_mode
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from ps_core.module_names import walk
from trainer_hooks.base.kernels import Kernel, KernelSpec, KernelTable, registration_of
from trainer_hooks.torchrec.custom_kernel import CUSTOM, CustomKernel, PooledLookup, SequenceLookup

_GROUP = "custom_kernel_group"


@dataclass
class KernelSharding(ParameterSharding):  # type: ignore[misc]
    """A table's place in the plan, and its kernel."""

    kernel: Kernel = None  # type: ignore[assignment]

    def get_additional_fused_params(self) -> dict[str, str]:
        """TorchRec puts tables in one module only if these are equal."""
        shared = sorted(registration_of(self.kernel).shared_params)
        return {_GROUP: repr([self.kernel.name, *map(self.kernel.params.get, shared)])}


def kernel_table(config: Any, kernel: Kernel) -> KernelTable:
    default = config.get_weight_init_min(), config.get_weight_init_max()
    return KernelTable(
        config.name, config.embedding_dim, uniform_range(config) or default, kernel.params
    )


def uniform_range(config: Any) -> tuple[float, float] | None:
    """The range of a table's initial values, or None if its `init_fn` is not known to be uniform.

    TorchRec's default `init_fn` is a partial of `uniform_`, with the range as its keywords.
    """
    if config.weight_init_min is not None or config.weight_init_max is not None:
        return config.get_weight_init_min(), config.get_weight_init_max()
    if isinstance(config.init_fn, partial) and config.init_fn.func is torch.nn.init.uniform_:
        return config.init_fn.keywords.get("a", 0.0), config.init_fn.keywords.get("b", 1.0)
    return None


class _HasCustomKernels:
    """A mixin for TorchRec's sharded collections, which set the attributes declared here."""

    module_sharding_plan: dict[str, Any]
    _table_name_to_config: dict[str, Any]
    _lookups: list[Any]
    _module_fqn: str | None
    _device: torch.device | None
    _env: Any

    _configs_attribute: str
    _constructed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._constructed = True
        for _, module in (each for lookup in self._lookups for each in walk(lookup)):
            if isinstance(module, CustomKernel):
                module.hears_of_loads = True

    def input_dist(self, ctx: Any, features: Any) -> Any:
        # A negative int32 would be routed as a uint32, to another rank than the same int64.
        if isinstance(features, KeyedJaggedTensor) and features.values().dtype != torch.int64:
            features = copy.copy(features)
            features._values = features.values().long()
        return super().input_dist(ctx, features)  # type: ignore[misc]

    def reset_parameters(self) -> None:
        configs = getattr(self, self._configs_attribute)
        setattr(self, self._configs_attribute, [c for c in configs if not self._is_custom(c.name)])
        try:
            super().reset_parameters()  # type: ignore[misc]
        finally:
            setattr(self, self._configs_attribute, configs)

    def _is_custom(self, table: str) -> bool:
        return isinstance(self.module_sharding_plan[table], KernelSharding)

    def _add_lookups(self, shardings: Iterable[tuple[str, Any]]) -> None:
        for name, sharding in shardings:
            kind = ShardingType(name)
            own, everyones = _groups(kind, sharding, self._env.rank)
            custom = [group for group in everyones if group.compute_kernel == CUSTOM]
            for table in (table for group in custom for table in group.embedding_tables):
                table.num_embeddings = 0  # which has TorchRec route its ids round-robin
            if custom:
                build = partial(self._build_kernel, kind, sharding)
                common = {"pg": self._env.process_group, "device": self._device, "env": self._env}
                self._lookups.append(self._lookup(kind, build, grouped_configs=own, **common))
            else:
                self._lookups.append(sharding.create_lookup())

    def _lookup(self, kind: Any, build: Any, **arguments: Any) -> Any:
        return SequenceLookup(build, **arguments)

    def _pooling_mode(self, kind: Any, group: Any) -> str:
        return "none"

    def _build_kernel(self, kind: Any, sharding: Any, group: Any) -> CustomKernel:
        names = group.table_names()
        kernels = [self.module_sharding_plan[name].kernel for name in names]
        count = 1 if kind == ShardingType.TABLE_WISE else self._env.world_size
        if kind == ShardingType.TABLE_ROW_WISE:
            count = sharding._local_size
        spec = KernelSpec(
            tuple(map(kernel_table, map(self._table_name_to_config.get, names), kernels)),
            tuple(i for i, t in enumerate(group.embedding_tables) for _ in t.feature_names),
            self._pooling_mode(kind, group),
            data_type_to_dtype(group.data_type),
            {name: value for name, value in group.fused_params.items() if _is_for_the_tbe(name)},
            (self._env.rank % count, count),
            self._device or torch.device("cpu"),
            self._module_fqn or "",
            self._env.rank,
        )
        return CustomKernel(group, spec, registration_of(kernels[0]).build(spec))


def _groups(kind: Any, sharding: Any, rank: int) -> tuple[list[Any], list[Any]]:
    """A sharding's groups of tables: this rank's, and all ranks'."""
    if kind not in (ShardingType.TABLE_WISE, ShardingType.ROW_WISE, ShardingType.TABLE_ROW_WISE):
        return [], []
    per_rank = sharding._grouped_embedding_configs_per_rank
    return per_rank[rank], [group for groups in per_rank for group in groups]


def _is_for_the_tbe(name: str) -> bool:
    return name not in (_GROUP, "enable_raw_embedding_streaming") and not name.startswith("res_")


class BagCollection(_HasCustomKernels, ShardedEmbeddingBagCollection):  # type: ignore[misc]
    _configs_attribute = "_embedding_bag_configs"

    def _create_lookups(self) -> None:
        self._add_lookups(zip(self._sharding_types, self._embedding_shardings, strict=True))

    def _lookup(self, kind: Any, build: Any, **arguments: Any) -> Any:
        return PooledLookup(build, sharding_type=kind, **arguments)

    def _pooling_mode(self, kind: Any, group: Any) -> str:
        # Where rows are spread over ranks this is "sum" even for means, which are divided later.
        return str(pooling_type_to_pooling_mode(group.pooling, kind).name.lower())


class SequenceCollection(_HasCustomKernels, ShardedEmbeddingCollection):  # type: ignore[misc]
    _configs_attribute = "_embedding_configs"

    def _create_lookups(self) -> None:
        self._add_lookups(self._sharding_type_to_sharding.items())

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchRec's constructor ends by loading the unsharded weights, unless they are on meta."""
        if not self._constructed:
            own = {
                f"embeddings.{name}.weight" for name in self._table_names if self._is_custom(name)
            }
            state_dict = {key: value for key, value in state_dict.items() if key not in own}
        return super().load_state_dict(state_dict, *args, **kwargs)
