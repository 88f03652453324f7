"""`MetricState`: what torchmetrics' and TorchRec's metrics leave out of their `state_dict`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ps_core.module_names import walk
from trainer_hooks.base.modules import is_a

_KINDS = ("Metric", "MetricCollection", "RecMetric", "RecMetricModule")
_UNDECLARED = (
    "_update_count",
    "_num_vals_seen",
    "min_val",
    "max_val",
    "_num_samples",
    "_update_buffers",
    "trained_batches",
)
"""The state that some metrics keep beside what they declare with `add_state`."""
_OF_WINDOW = ("_buffers", "_used_sizes", "_window_used_size")


class MetricState:
    """This rank's state of every metric in the given modules."""

    def __init__(self, holders: Mapping[str, object]) -> None:
        self.metrics: dict[str, Any] = {
            f"{name}.{prefix}": module
            for name, holder in holders.items()
            if isinstance(holder, nn.Module)
            for prefix, module in walk(holder)
            if is_a(module, *_KINDS)
        }

    def state_dict(self) -> dict[str, Any]:
        for metric in self.metrics.values():
            if is_a(metric, "MetricCollection"):
                metric.values(copy_state=False)  # which updates the members that share a state
        return {key: _state_of(metric) for key, metric in self.metrics.items()}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for key in state.keys() & self.metrics.keys():
            metric = self.metrics[key]
            for name, value in state[key]["values"].items():
                setattr(metric, name, value)
            for name, window in _windows_of(metric).items():
                vars(window).update(state[key]["windows"].get(name, {}))
            if hasattr(metric, "_computed"):
                metric._computed = None


def _state_of(metric: Any) -> dict[str, Any]:
    names = [*getattr(metric, "_defaults", ()), *(n for n in _UNDECLARED if n in vars(metric))]
    return {
        "values": {name: getattr(metric, name) for name in names},
        "windows": {
            name: {field: getattr(window, field) for field in _OF_WINDOW}
            for name, window in _windows_of(metric).items()
        },
    }


def _windows_of(metric: Any) -> dict[str, Any]:
    return getattr(metric, "_batch_window_buffers", None) or {}
