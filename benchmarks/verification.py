"""What the default `verify` costs MiniLM, as ratios to `verify=False`. The builds are real, and the runs emulated.

Each start is a fresh process, timed from opening to the first answer. The reference is real work on the CPU.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from statistics import median

from startup import touch_free_memory

ROUNDS = 9


def first_answer(model: str, cache: str, verify: str) -> float:
    import tensorrt_rtx  # noqa: F401
    from real_models import MINILM

    from trt_ep import InferenceSession

    feed = MINILM.make_feed(128)
    keywords = {"verify": False} if verify == "off" else {}
    started = time.perf_counter()
    with InferenceSession(model, device="emulator", cache_dir=cache, **keywords) as session:
        session.run(None, feed)
        return time.perf_counter() - started


def main() -> None:
    from real_models import MINILM

    model = MINILM.download()
    ratios = {"cold": [], "warm": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for found in ratios.values():
                seconds = {}
                for verify in ("on", "off"):
                    touch_free_memory()
                    command = [sys.executable, __file__, model, f"{cache}/{verify}", verify]
                    seconds[verify] = float(subprocess.check_output(command))
                found.append(seconds["on"] / seconds["off"])
    for start, found in ratios.items():
        print(f"{start} start: {median(found):.2f} x ({min(found):.2f} to {max(found):.2f})")
    print(f"Medians of {ROUNDS} rounds. Targets: cold at most 1.15 x, and warm 1 x.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(first_answer(*sys.argv[1:]))
