"""Requests that share an event loop, and a pool of four contexts."""

import asyncio

from detector import make_detector, make_image
from machine import use_emulator_if_no_gpu

import trt_ep


async def handle(session: trt_ep.InferenceSession, request: int) -> int:
    (classes,) = await session.arun(["classes"], make_image(64, seed=request))
    return int(classes[0].argmax())


async def main() -> None:
    with trt_ep.InferenceSession(make_detector(), contexts=4) as session:
        session.warmup(make_image(64))
        print("Class of each best box:", await asyncio.gather(*(handle(session, request) for request in range(16))))


use_emulator_if_no_gpu()
asyncio.run(main())
