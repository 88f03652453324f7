"""`JobLoader`: puts a rank's saved state back into the objects around a model."""

from typing import Any

from torch.optim import Optimizer

from ps_core.errors import ConflictError
from trainer_hooks.base.generators import GENERATORS, TORCH
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture.optimizer_wrappers import plain_optimizers
from trainer_hooks.checkpoint.saved_state import SavedState
from trainer_hooks.model.job_state import DDP, FUSED, GRADIENTS, HISTORIES, ROSTER, JobState
from trainer_hooks.stream.trainer_state import BUFFERS, LOOP, stateful_key

_UNTOUCHED = "Nothing was restored"


class JobLoader:
    """The constructor reads and checks the state. Only `rehearse` and `load` change anything."""

    def __init__(self, job: JobState, saved: SavedState | None, ranks: Ranks, where: str) -> None:
        """`where` names the saved step, for messages."""
        self._job, self._saved, self._where = job, saved, where
        state = saved.of_rank(ranks.rank % saved.world_size) if saved else {}
        self.has_every_table = ROSTER in state
        """False of format 1, which left out the tables that lacked the flag."""
        self.state = self._from_format_1(state) if "generators" in state else state
        if saved:
            self._keep_what_fits(saved, ranks)
        self._check()
        inner = plain_optimizers([*job.options.optimizers, *job.found])
        self._stand_ins = {
            name: each.stand_in(self.state.get(name, {"groups": []}))
            for name, each in job.optimizers.items()
            if each.optimizer in inner and (name in self.state or name in job.given)
        }

    @property
    def optimizers(self) -> list[Optimizer]:
        """For `restore` to fill with the state that is in tables."""
        return list(self._stand_ins.values())

    def rehearse(self) -> None:
        """A collective, which comes before `load`."""
        self._job.ddp.rehearse(self.state.get(DDP, {}))

    def load(self) -> None:
        """Call this once the tables have been restored."""
        for name, stand_in in self._stand_ins.items():
            self._job.optimizers[name].adopt(stand_in)
        for name, each in self._job.objects().items():
            if name in self.state:
                each.load_state_dict(self.state[name])
        self._job.await_late(self.state, self.state.get(ROSTER, {}).get("late", ()))

    def _keep_what_fits(self, saved: SavedState, ranks: Ranks) -> None:
        unwanted = set() if ranks.rank else {BUFFERS}  # the tables hold the first rank's
        if saved.world_size != ranks.size:
            unwanted |= {BUFFERS, DDP, GRADIENTS, HISTORIES, LOOP}
        if ranks.rank >= saved.world_size:  # a new rank must not repeat another's numbers
            unwanted |= GENERATORS.keys()
        self.state = {name: self.state[name] for name in self.state if name not in unwanted}
        others = (_fused_of(saved.of_rank(rank)) for rank in range(saved.world_size))
        self.state[FUSED] = self._job.fused.completed(self.state.get(FUSED, {}), others)

    def _check(self) -> None:
        job, roster = self._job, self.state.get(ROSTER, {})
        for name in job.options.stateful or {}:
            if stateful_key(name) not in self.state:
                raise ConflictError(
                    f"{self._where} has no state for {name!r} of `stateful`; leave it out to go on "
                    f"without. {_UNTOUCHED}"
                )
        for name in roster.get("unsaved", ()):
            raise ConflictError(
                f"{name} trained the model, and {self._where} does not hold its state; use "
                f"restore() and attach() to go on without. {_UNTOUCHED}"
            )
        missing = [name for name in roster.get("needed", ()) if name not in job.optimizers]
        new = [name for name in job.given if roster and name not in self.state]
        if missing or new:
            difference = (
                f"had {missing[0]}, and this one does not" if missing else f"lacked {new[0]}"
            )
            raise ConflictError(
                f"the run that saved {self._where} {difference}; build the same optimizers before "
                f"resume(), or use restore() and attach() to go on with others. {_UNTOUCHED}"
            )
        for name, each in job.optimizers.items():
            if name in self.state:
                each.check(self.state[name])

    def _from_format_1(self, old: dict[str, Any]) -> dict[str, Any]:
        """It had the groups of the given optimizers by position, and torch's generator alone."""
        state = {name: old[name] for name in old if name.startswith("stateful[")}
        state |= {
            TORCH: old["generators"],
            FUSED: _fused_of(old),
            HISTORIES: old.get("histories", {}),
        }
        given = self._job.given
        if len(saved := old.get("param_groups", [[]] * len(given))) != len(given):
            raise ConflictError(
                f"the run had {len(saved)} optimizers, and `optimizers` has {len(given)}; give the "
                f"same ones in the same order, or use restore() and attach(). {_UNTOUCHED}"
            )
        return state | {
            name: {"groups": groups} for name, groups in zip(given, saved, strict=True) if groups
        }


def _fused_of(state: dict[str, Any]) -> dict[str, Any]:
    """In format 1, `rate_follows` said that the loop was about to pass the group's rate on."""
    tables: dict[str, Any] = state.get(FUSED) or state.get("tables", {})
    return {
        name: saved | {"lr": saved["group"]["lr"]} if saved.get("rate_follows") else saved
        for name, saved in tables.items()
    }
