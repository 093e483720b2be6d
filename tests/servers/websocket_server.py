import asyncio

import websockets

count = 0


async def talk(socket):
    global count
    async for message in socket:
        count += 1
        await asyncio.sleep(0.01)
        await socket.send(await asyncio.to_thread(str, count) if message == "count" else message)


async def main():
    async with websockets.serve(talk, "0.0.0.0", 8000, max_size=None):
        await asyncio.Future()


asyncio.run(main())
