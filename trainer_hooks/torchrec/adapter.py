"""`TorchRec`: all that the rest of trainer_hooks asks about TorchRec's modules."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection
from torchrec.distributed.types import ShardedModule, ShardingEnv2D
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from ps_core.errors import InvalidInputError
from ps_core.torch_versions import check_version
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.torchrec import collision, flags, pipelines, pools, sharded
from trainer_hooks.torchrec.collision_history import CollisionHistory


class TorchRec:
    def is_sharded(self, module: nn.Module) -> bool:
        return isinstance(module, DistributedModelParallel | ShardedModule)

    def is_wrapper(self, module: nn.Module) -> bool:
        return isinstance(module, DistributedModelParallel)

    def has_kernels(self, module: nn.Module) -> bool:
        return isinstance(module, sharded.COLLECTIONS)

    def kernel_modules(
        self, collection: nn.Module, prefix: str
    ) -> Iterator[tuple[str, list[str], nn.Module]]:
        """The modules that hold its rows on this rank, each with its prefix and its tables."""
        prefix += f"{sharded.container_of(collection)}."
        for kernel in sharded.kernels_of(collection):
            yield prefix, kernel.config.table_names(), kernel.emb_module

    def group_of(self, module: nn.Module) -> "dist.ProcessGroup | None":
        return getattr(self._env(module), "process_group", None)

    def has_flag(self, module: nn.Module) -> bool:
        """False of a collection that is still being built, and has yet to make its lookups."""
        built = self.has_kernels(module) and hasattr(module, "_lookups")
        return built and flags.Flags.of(module).given

    def check(self, modules: list[nn.Module]) -> None:
        """Refuse what would stream wrongly, or not at all."""
        for module in modules:
            if type(module).__module__.startswith("torchrec."):
                check_version("torchrec")
            if isinstance(module, DMPCollection) or isinstance(self._env(module), ShardingEnv2D):
                raise InvalidInputError(
                    "2D sharding (DMPCollection) cannot be streamed: its replicas hold different "
                    "rows between syncs, and a sync changes rows outside the backward pass. "
                    "Use DistributedModelParallel"
                )
        flags.check([flags.Flags.of(m) for m in modules if isinstance(m, sharded.COLLECTIONS)])

    def add(
        self,
        inventory: Inventory,
        module: nn.Module,
        prefix: str,
        visit: Callable[[nn.Module, str], None],
    ) -> bool:
        """Add a module's parts and return True, or leave it to be walked like any other."""
        if isinstance(module, ShardedModule) and inventory.binding.watch:
            pipelines.watch(inventory.binding, module)
        if isinstance(module, sharded.COLLECTIONS):
            sharded.add_collection(inventory, module, prefix)
        elif isinstance(module, collision.WRAPPERS):
            collision.add_wrapper(inventory, module, prefix, visit)
        elif isinstance(module, pools.POOLS):
            pools.add_pool(inventory, module, prefix)
        elif isinstance(module, ShardedFeatureProcessedEmbeddingBagCollection):
            return False
        elif isinstance(module, ShardedModule):
            if inventory.binding.options.dense or any(map(self.has_flag, module.modules())):
                raise InvalidInputError(
                    f"{prefix[:-1] or 'the model'!r} is a {type(module).__name__}, which cannot "
                    "be streamed; give it a table_parts() method, or leave it out: no flag on its "
                    "tables, and dense=False"
                )
        else:
            return False
        return True

    def fused_optimizers(self, model: Any) -> list[Optimizer]:
        return [model.fused_optimizer] if isinstance(model, DistributedModelParallel) else []

    def fused_groups(self, modules: Iterable[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
        """For each module of `kernel_modules` that is fused, its optimizer's parameter group."""
        return {
            kernel.emb_module: kernel.fused_optimizer.param_groups[0]
            for collection in filter(self.has_kernels, modules)
            for kernel in sharded.kernels_of(collection)
            if hasattr(type(kernel), "fused_optimizer")
        }

    def histories(
        self, holders: Iterable[tuple[str, object, nn.Module]]
    ) -> Iterator[tuple[str, CollisionHistory]]:
        for prefix, _, module in holders:
            if isinstance(module, MCHManagedCollisionModule):
                yield prefix, CollisionHistory(module)

    def _env(self, module: nn.Module) -> Any:
        if not self.is_sharded(module):
            return None
        return getattr(module, "_env", None) or getattr(module, "_sharding_env", None)
