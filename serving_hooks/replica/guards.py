"""Makes a model's methods readers of a `Gate`, in a way that torch's compilers can see through.

Forward hooks would not do: they miss `module.forward(...)` and a `KeyboardInterrupt`.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import update_wrapper
from types import FunctionType
from typing import Any

import torch

from ps_core.errors import ConflictError
from serving_hooks.replica.freezing import check_traced_call
from serving_hooks.replica.gate import Gate

_INSIDE_A_GRAPH = (
    "serving_hooks cannot hold updates off from inside a compiled graph; pass the compiled "
    "module to follow(), or make this call inside `with replica.paused():`"
)


def guard(gate: Gate, methods: Sequence[tuple[object, str]]) -> Callable[[], None]:
    """Guard each named method of these objects, until the returned function is called."""
    if any(isinstance(vars(owner).get(name), _Guard) for owner, name in methods):
        raise ConflictError("this model already follows a server; close that replica first")
    guards = ExitStack()
    for owner, name in methods:
        guards.callback(_Guard(gate, owner, name).remove)
    return guards.close


def is_guarded_by(gate: Gate, owner: object, name: str) -> bool:
    method = vars(owner).get(name)
    return isinstance(method, _Guard) and method.gate is gate


class _StandIn:
    """Stands in for one method of one object."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._method: Callable[..., Any] = getattr(owner, name)
        self._was_own = name in vars(owner)
        vars(owner)[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model follows nothing, so it gets its class's plain method.
        if isinstance(self._owner, torch.fx.GraphModule):
            return str, ()  # A copy generates its own `forward`, and drops this placeholder.
        return getattr, (self._owner, self._name)

    def remove(self) -> None:
        if self._was_own:
            vars(self._owner)[self._name] = self._method
        else:
            del vars(self._owner)[self._name]


class LoadWatch(_StandIn):
    """Tells `note` the keys that a module loads. A hook of torch's would travel with each copy."""

    def __init__(self, module: object, note: Callable[[list[str]], None]) -> None:
        self._note = note
        super().__init__(module, "_load_from_state_dict")

    def __call__(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        try:
            self._method(state_dict, prefix, *args, **kwargs)
        finally:
            self._note(keys)


class _Guard(_StandIn):
    def __init__(self, gate: Gate, owner: object, name: str) -> None:
        self.gate = gate
        # Dynamo keeps a few graphs for each code object, so each guard needs its own.
        self._call = FunctionType(_call.__code__.replace(), globals())
        super().__init__(owner, name)
        update_wrapper(self, self._method, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.gate.held or torch.compiler.is_exporting():
                return _call(self._method, args, kwargs)
            torch._dynamo.graph_break(msg=_INSIDE_A_GRAPH)
        with self.gate:
            return self._call(self._method, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """TorchScript and `torch.export` read the method's code, globals and closure."""
        return getattr(self._method, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript finds the source of nothing but a function. Dynamo must not see one."""
        return _Guard if torch.jit._script._TOPLEVEL else FunctionType  # type: ignore[attr-defined]


def _call(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives Dynamo a frame in which to begin a graph, since it skips torch's own modules."""
    if torch.compiler.is_dynamo_compiling():
        check_traced_call()
    return method(*args, **kwargs)


def begin_no_graph(function: Callable[..., Any], *, nor_below: bool) -> None:
    """Stop Dynamo from beginning a graph in this function or, if `nor_below`, in its callees.

    Unlike `torch.compiler.disable`, this lets a graph that has begun pass through.
    """
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_below else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


begin_no_graph(_Guard.__call__, nor_below=False)
begin_no_graph(Gate.__enter__, nor_below=True)
begin_no_graph(Gate.__exit__, nor_below=True)
