"""`TrainPipelineSemiSync`, whose batches take several backward passes.

It detaches each sharded module's output. The loss's pass ends there, and a further pass for each
module then updates its tables. The other pipelines make one pass, and need nothing from us.
"""

from torch import nn

from trainer_hooks.base.hooks import Hook
from trainer_hooks.base.part import Binding


def watch(binding: Binding, sharded: nn.Module) -> None:
    def forwarded(module: nn.Module, *_: object) -> None:
        # A pipeline replaces `forward` by an object that knows the current batch.
        batch = getattr(vars(module).get("forward"), "_context", None)
        detached = getattr(batch, "embedding_tensors", None) if module.training else None
        binding.clock.await_pass(id(module), detached[-1] if detached else ())

    binding.cleanup.callback(sharded.register_forward_hook(Hook(forwarded)).remove)
