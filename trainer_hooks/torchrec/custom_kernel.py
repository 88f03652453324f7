"""Fits a registered kernel's module into TorchRec's lookups, where a TBE's wrapper would be."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.embedding_lookup import (
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule

from ps_core.errors import InvalidInputError
from trainer_hooks.base.kernels import KernelSpec
from trainer_hooks.base.part import Binding, Part, Streamable

CUSTOM = EmbeddingComputeKernel.CUSTOMIZED_KERNEL

_FBGEMM_LEARNING_RATE = 0.01


class CustomKernel(BaseEmbedding, FusedOptimizerModule):  # type: ignore[misc]
    """It shows TorchRec no weights, so no `state_dict` can pass a cache off as a table."""

    def __init__(self, config: Any, spec: KernelSpec, module: torch.nn.Module) -> None:
        super().__init__()
        self._config = config
        self._shard = spec.shard
        self._emb_module = module
        self.hears_of_loads = False
        """False during TorchRec's constructor, which loads a new model's initial weights."""
        self._optim = _Optimizer(
            module, spec.fused_params.get("learning_rate", _FBGEMM_LEARNING_RATE)
        )

    @property
    def config(self) -> Any:
        return self._config

    @property
    def emb_module(self) -> torch.nn.Module:
        return self._emb_module

    @property
    def fused_optimizer(self) -> Any:
        return self._optim

    def forward(self, features: Any, **merged_output: Any) -> torch.Tensor:
        if any(value is not None for value in merged_output.values()):
            raise InvalidInputError(
                "with variable batches, a custom kernel's tables must be the only group of their "
                "sharding type on a rank; shard the other tables in another way"
            )
        weights = features.weights_or_none()
        if weights is not None and not weights.is_floating_point():
            weights = None  # positions, for a feature processor
        output: torch.Tensor = self._emb_module(
            **self._inputs(features), per_sample_weights=weights
        )
        return output

    def prefetch(self, features: Any) -> None:
        if prefetch := getattr(self._emb_module, "prefetch", None):
            prefetch(**self._inputs(features))

    def _inputs(self, features: Any) -> dict[str, Any]:
        index, count = self._shard
        # Round-robin routing sent uint64(id) // count. This wraps around to the id's own bits.
        ids = features.values() * count + index if count > 1 else features.values()
        inputs = {"indices": ids, "offsets": features.offsets().long()}
        if features.variable_stride_per_key():
            inputs["batch_size_per_feature_per_rank"] = features.stride_per_key_per_rank()
        return inputs

    def table_parts(self, binding: Binding) -> Sequence[Part]:
        if isinstance(self._emb_module, Streamable):
            return self._emb_module.table_parts(binding)
        if wanted := [name for name in self._config.table_names() if name not in binding.skipped]:
            raise InvalidInputError(
                f"table {wanted[0]!r} cannot be streamed or restored: its kernel's module, "
                f"{type(self._emb_module).__name__}, has no table_parts()"
            )
        return ()

    def state_dict(self, destination: Any = None, *_: Any, **__: Any) -> Any:
        return OrderedDict() if destination is None else destination

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[Any]:
        return iter(())

    named_buffers = named_parameters_by_table = named_parameters

    def flush(self) -> None:
        """TorchRec calls this before `state_dict`, which has nothing of ours."""

    def purge(self) -> None:
        """TorchRec calls this on `load_state_dict`. The module's share of that is empty."""
        if self.hears_of_loads:
            self._emb_module.load_state_dict({}, strict=False)


class _Optimizer(FusedOptimizer):  # type: ignore[misc]
    """Has no state to show, but lets a scheduler reach the module's learning rate."""

    def __init__(self, module: torch.nn.Module, learning_rate: float) -> None:
        super().__init__({}, {}, [{"params": [], "lr": learning_rate}])
        self._module = module

    def step(self, closure: Any = None) -> None:
        if set_learning_rate := getattr(self._module, "set_learning_rate", None):
            set_learning_rate(self.param_groups[0]["lr"])

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()


class _BuildsCustomKernels:
    """A mixin for TorchRec's lookups, which go on building the other kernels."""

    _emb_modules: Any
    _feature_splits: list[int]

    def __init__(self, build: Callable[[Any], CustomKernel], **arguments: Any) -> None:
        self._build = build
        super().__init__(**arguments)

    def _create_embedding_kernel(self, config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.compute_kernel == CUSTOM:
            return self._build(config)
        return super()._create_embedding_kernel(config, *args, **kwargs)  # type: ignore[misc]

    def prefetch(self, sparse_features: Any, forward_stream: Any = None) -> None:
        groups = sparse_features.split(self._feature_splits)
        for kernel, features in zip(self._emb_modules, groups, strict=True):
            if isinstance(kernel, CustomKernel):
                kernel.prefetch(features)
        # For its own cached kernels. Should it call our modules too, that changes no result.
        super().prefetch(sparse_features, forward_stream)  # type: ignore[misc]


class PooledLookup(_BuildsCustomKernels, GroupedPooledEmbeddingsLookup):  # type: ignore[misc]
    pass


class SequenceLookup(_BuildsCustomKernels, GroupedEmbeddingsLookup):  # type: ignore[misc]
    pass
