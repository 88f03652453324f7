"""Finds the trainer's buffers whose updates a model that `torch.fx` traced would never see.

Unless told otherwise, tracing computes at once whatever depends on buffers alone, and keeps only
the result: a constant tensor, a Python number, or the branch that was taken. Nothing records where
a constant came from. So a trace is judged by the buffers that the server has.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ps_core.module_names import table_name, walk
from serving_hooks.replica.discovery import TRACED_CONSTANT, is_excluded

_CURE = "trace with a torch.fx.Tracer whose proxy_buffer_attributes is true"


class Traces:
    """The traced parts of a model, which may be none."""

    def __init__(self, model: nn.Module, exclude: Sequence[str]) -> None:
        self._roots = tuple(prefix for prefix, module in walk(model) if _is_trace(module))
        self._modules = {at: module for at, module in walk(model) if at.startswith(self._roots)}
        self._exclude = exclude

    def problem_with(self, buffer: str) -> str | None:
        """Why predictions might not follow the trainer's buffer of this name."""
        roots = [root for root in self._roots if buffer.startswith(root)]
        if not roots or is_excluded(buffer, self._exclude):
            return None
        root, prefix = max(roots, key=len), buffer[: buffer.rfind(".") + 1]
        owner = self._modules.get(prefix)
        if prefix != root and owner is not None and _class_name(owner) != "Module":
            return None  # Tracing kept this module as a leaf, so its code still reads the buffer.
        if not isinstance(getattr(owner, buffer.removeprefix(prefix), None), torch.Tensor):
            return (
                f"the traced model lacks this buffer, and may have frozen its value; {_CURE}. If "
                f"predictions do not read it, pass exclude=[{buffer!r}]"
            )
        for name in (table_name(root + each) for each in _users_constants(self._modules[root])):
            if not is_excluded(name, self._exclude):
                return (
                    f"tracing may have made the constant {name!r} from this buffer; {_CURE}. If "
                    f"it comes from no buffer, pass exclude=[{name!r}]"
                )
        return None


def _is_trace(module: nn.Module) -> bool:
    """Once a trace is scripted, only its constants give it away."""
    if isinstance(module, torch.fx.GraphModule):
        return not hasattr(module, "range_constraints")  # `torch.export` freezes no buffer
    return bool(_constants(module))


def _class_name(module: nn.Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def _constants(module: nn.Module) -> list[str]:
    return [name for name, _ in module._buffers.items() if TRACED_CONSTANT.fullmatch(name)]


def _users_constants(trace: nn.Module) -> list[str]:
    """Less those that TorchRec's own modules are known to have made, such as DLRM's indices."""
    torchrecs = set()
    for node in trace.graph.nodes if isinstance(trace, torch.fx.GraphModule) else ():
        stack = list(node.meta.get("nn_module_stack", {}).values())
        if stack and getattr(stack[-1][1], "__module__", "").startswith("torchrec."):
            torchrecs.add(node.target)
    return [name for name in _constants(trace) if name not in torchrecs]
