"""Keeps the event loop's turns short. A health check takes about eight, whatever else they hold."""

import asyncio


class Pacer:
    """Lets a crowd of streams go on one a turn, in the order of their coming."""

    def __init__(self) -> None:
        self._place = asyncio.Semaphore()

    async def wait(self) -> None:
        async with self._place:
            await asyncio.sleep(0)
