"""Keeps the event loop's turns short. A health check takes about eight, whatever else they hold."""

import asyncio

_PER_TURN = 2


class Pacer:
    """Lets a crowd of streams go on a few at a time, in the order of their coming."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_PER_TURN)

    async def wait(self) -> None:
        async with self._places:
            await asyncio.sleep(0)
