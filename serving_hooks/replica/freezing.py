"""Refuses Inductor's freezing, which gives a compiled graph its own copy of the weights.

`follow` checks the modules that are compiled already. Later, the guards check whenever Dynamo
traces a call of the model, wherever `torch.compile` was applied.
"""

import sys
from typing import Any

import torch
from torch import nn

from ps_core.errors import InvalidInputError
from ps_core.module_names import unwrap, walk


def check_compiled_modules(model: nn.Module) -> None:
    inductor = sys.modules.get("torch._inductor.config")
    for _, module in walk(model):
        compiled = module if "_orig_mod" in module._modules else unwrap(module)._compiled_call_impl
        if compiled is not None:
            _refuse_freezing(bool(inductor and inductor.freezing), compiled)


def check_traced_call() -> None:
    """Dynamo traces this function, so it traces the call again if the global switch changes."""
    if not torch.compiler.is_exporting():
        _check_current_compilation(torch._inductor.config.freezing)


def _check_current_compilation(switched_on: bool) -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    _refuse_freezing(switched_on, InstructionTranslator.current_tx().output.compiler_fn)
    return True


# This makes Dynamo run the function instead of tracing it, so that its error ends the compilation.
# `torch.compiler.assume_constant_result` sets the same mark, but takes seconds to import Dynamo.
vars(_check_current_compilation)["_dynamo_marked_constant"] = True


def _refuse_freezing(switched_on: bool, compiler: object) -> None:
    options: dict[str, Any] = getattr(compiler, "get_compiler_config", dict)() or {}
    if switched_on or options.get("freezing"):
        raise InvalidInputError(
            "with Inductor's freezing, a compiled model serves its own copy of the weights; "
            "unset TORCHINDUCTOR_FREEZING, torch._inductor.config.freezing and that option of "
            "torch.compile"
        )
