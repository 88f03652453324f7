import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ps_core.module_names import plain_key, table_name, unwrap, walk


def build():
    """Its own child called `module` is no wrapper's, and stays in the names."""
    return nn.ModuleDict({"module": nn.Linear(1, 1), "top": nn.Sequential(nn.Linear(1, 1))})


def test_wrappers_at_any_depth_leave_no_trace_in_names():
    model = build()
    model["top"][0] = torch.compile(model["top"][0])
    model["top"] = checkpoint_wrapper(model["top"])
    wrapped = torch.compile(model)
    expected = list(build().state_dict())
    assert [plain_key(wrapped, key) for key in wrapped.state_dict()] == expected
    assert [prefix + name for prefix, m in walk(wrapped) for name in m._parameters] == expected
    assert unwrap(wrapped) is model


def test_a_stored_name_may_have_a_wrapper_that_keys_leave_out():
    assert table_name("top._checkpoint_wrapped_module.0.weight") == "top.0"
