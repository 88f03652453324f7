"""Keeps the event loop's turns short, because even a health check needs about eight turns."""

import asyncio


class Pacer:
    """Lets one waiting stream go on in each turn of the event loop, in order of arrival."""

    def __init__(self) -> None:
        self._place = asyncio.Semaphore()

    async def wait(self) -> None:
        async with self._place:
            await asyncio.sleep(0)
