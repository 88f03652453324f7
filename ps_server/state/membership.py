"""This shard's place in its fleet."""

from dataclasses import dataclass, field

from ps_core.arrays import Ids
from ps_core.errors import InvalidInputError, WrongShardError
from ps_core.placement import Placement


@dataclass(frozen=True)
class Membership:
    addresses: tuple[str, ...] = ("",)
    placement: Placement = field(default_factory=Placement)
    index: int = 0

    @staticmethod
    def parse(text: str, index: int) -> "Membership":
        """Read `HOST:PORT[=CAPACITY],...`. No text means a lone server."""
        addresses, capacities = [], []
        for part in text.split(",") if text else ():
            address, _, capacity = part.strip().partition("=")
            try:
                capacities.append(float(capacity or 1))
                int(address.rsplit(":", 1)[1])
            except (ValueError, IndexError):
                raise InvalidInputError(
                    f"--fleet takes HOST:PORT[=CAPACITY] with commas between, not {part!r}"
                ) from None
            addresses.append(address)
        if len(set(addresses)) < len(addresses):
            raise InvalidInputError("--fleet names one address twice; give each shard its own")
        if not 0 <= index < max(len(addresses), 1):
            raise InvalidInputError(f"--shard {index} is not a position in --fleet, counted from 0")
        if not text:
            return Membership()
        return Membership(tuple(addresses), Placement.by_capacity(capacities), index)

    @property
    def place(self) -> str:
        return f"{self.index}/{len(self.placement)}"

    def check_own(self, ids: Ids) -> None:
        if len(self.placement) > 1 and len(ids):
            shards = self.placement.shard_of(ids)
            if (foreign := shards != self.index).any():
                raise WrongShardError(
                    f"id {ids[foreign][0]} belongs to shard {shards[foreign][0]}, not to shard "
                    f"{self.index}; route by DescribeFleet, and give all shards the same --fleet"
                )
