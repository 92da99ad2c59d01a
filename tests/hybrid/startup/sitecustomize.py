"""On PYTHONPATH, this makes "cuda:N" the hybrid device in a test's subprocesses. It imports nothing ahead of them."""

import atexit
import os
import sys
from importlib.machinery import PathFinder

_devices = []


def _open(ordinal):
    from hybrid.device import HybridDevice

    _devices.append(HybridDevice(ordinal))
    return _devices[-1]


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "trt_ep.gpu.device":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), setattr(module, "CudaDevice", _open))
        return spec


@atexit.register  # First, so that it runs after trt_ep has closed its sessions.
def _fail_if_a_rule_was_broken():
    if broken := [violation for device in _devices for violation in device.violations]:
        print(*broken, sep="\n", file=sys.stderr, flush=True)
        os._exit(1)


sys.meta_path.insert(0, _Finder)
