"""Eight threads with a context each. New image sizes are built in the background, so no request waits for one."""

from concurrent.futures import ThreadPoolExecutor

from detector import make_detector, make_image
from machine import use_emulator_if_no_gpu

import trt_ep

use_emulator_if_no_gpu()
with trt_ep.InferenceSession(make_detector(), contexts="per_thread", on_new_shape="background") as session:
    session.warmup(make_image(32))
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda size: len(session.run(["boxes"], make_image(size))[0]), range(32, 256, 8))
        print("Boxes in each image:", list(found))
    print(session.stats())
