"""Finds the trainer's buffers whose updates a traced model would never see.

Unless told otherwise, `torch.fx` computes at once whatever depends on buffers alone, and keeps only
the result: a constant tensor, a Python number, or the branch that was taken. `torch.jit.trace` does
the same for numbers and branches. Nothing records where a constant came from. So a trace is judged
by the buffers that the server has.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from ps_core.module_names import table_name, walk
from serving_hooks.replica.discovery import PROXY_BUFFERS, TRACED_CONSTANT, is_excluded

_STACK_FRAME = re.compile(r".*\(\d+\): ")
"""How a node of `torch.jit.trace` cites its source. A scripted node quotes its lines instead."""


class Traces:
    """The traced parts of a model, which may be none."""

    def __init__(self, model: nn.Module, exclude: Sequence[str]) -> None:
        self._roots = tuple(prefix for prefix, module in walk(model) if _is_fx_trace(module))
        self._modules = {at: module for at, module in walk(model) if at.startswith(self._roots)}
        self._unread = _unread_by_jit_traces(model)
        self._exclude = exclude

    def problem_with(self, buffer: str) -> str | None:
        """Why predictions might not follow the trainer's buffer of this name."""
        if is_excluded(buffer, self._exclude):
            return None
        if buffer in self._unread:
            return (
                "the traced model never reads this buffer, and may have frozen its value; script "
                f"the model instead. If predictions do not need it, pass exclude=[{buffer!r}]"
            )
        if not (roots := [root for root in self._roots if buffer.startswith(root)]):
            return None
        root, prefix = max(roots, key=len), buffer[: buffer.rfind(".") + 1]
        owner = self._modules.get(prefix)
        if prefix != root and owner is not None and _class_name(owner) != "Module":
            return None  # Tracing kept this module as a leaf, so its code still reads the buffer.
        if not isinstance(getattr(owner, buffer.removeprefix(prefix), None), torch.Tensor):
            return (
                f"the traced model lacks this buffer, and may have frozen its value; "
                f"{PROXY_BUFFERS}. If predictions do not read it, pass exclude=[{buffer!r}]"
            )
        for name in (table_name(root + each) for each in _user_constants(self._modules[root])):
            if not is_excluded(name, self._exclude):
                return (
                    f"tracing may have made the constant {name!r} from this buffer; "
                    f"{PROXY_BUFFERS}. If it comes from no buffer, pass exclude=[{name!r}]"
                )
        return None


def _is_fx_trace(module: nn.Module) -> bool:
    if isinstance(module, torch.fx.GraphModule):
        return not hasattr(module, "range_constraints")  # `torch.export` freezes no buffer
    scripted_from = module._c._type().qualified_name() if isinstance(module, ScriptModule) else ""
    return scripted_from.startswith("__torch__.torch.fx.graph_module.") or bool(_constants(module))


def _unread_by_jit_traces(model: nn.Module) -> set[str]:
    """The buffers inside the results of `torch.jit.trace` that no TorchScript method reads."""
    modules = {at: module for at, module in walk(model) if isinstance(module, ScriptModule)}
    roots = tuple(at for at, module in modules.items() if _is_jit_trace(module))
    unread = {
        at + name
        for at, module in modules.items()
        for name, _ in module._buffers.items()
        if at.startswith(roots) and name != "num_batches_tracked"  # which only training reads
    }
    for at, module in modules.items() if unread else ():
        for graph in _graphs(module):
            unread -= {at + _path(node) for node in graph.findAllNodes("prim::GetAttr")}
    return unread


def _is_jit_trace(module: ScriptModule) -> bool:
    """Once a trace is saved and loaded, its class no longer tells."""
    sources = (node.sourceRange() for graph in _graphs(module) for node in graph.nodes())
    return bool(_STACK_FRAME.match(next(filter(None, sources), "")))


def _graphs(module: ScriptModule) -> Iterator[Any]:
    return (module._c._get_method(name).graph for name in module._c._method_names())


def _path(node: Any) -> str:
    """The dotted path of the attribute that a `prim::GetAttr` node reads."""
    owner = node.input().node()
    return (_path(owner) + "." if owner.kind() == "prim::GetAttr" else "") + str(node.s("name"))


def _class_name(module: nn.Module) -> str:
    return str(getattr(module, "original_name", type(module).__name__))


def _constants(module: nn.Module) -> list[str]:
    return [name for name, _ in module._buffers.items() if TRACED_CONSTANT.fullmatch(name)]


def _user_constants(trace: nn.Module) -> list[str]:
    """A trace's constants, except those that TorchRec's modules made, such as DLRM's indices."""
    from_torchrec = set()
    for node in trace.graph.nodes if isinstance(trace, torch.fx.GraphModule) else ():
        stack = list(node.meta.get("nn_module_stack", {}).values())
        if stack and getattr(stack[-1][1], "__module__", "").startswith("torchrec."):
            from_torchrec.add(node.target)
    return [name for name in _constants(trace) if name not in from_torchrec]
