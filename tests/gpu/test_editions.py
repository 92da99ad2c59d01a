"""The paths that only the full edition takes, as far as they can be followed without it."""

import sys
from types import SimpleNamespace

import pytest
from support import run_python
from systems import crashes_under_wine

from trt_ep.api.device_choice import unsupported_by_edition
from trt_ep.gpu import edition as editions
from trt_ep.gpu.device import CudaDevice
from trt_ep.spec.options import BuildOptions, Options
from trt_ep.store.keys import targets_for

RTX = editions.load_edition(editions.RTX)
FULL = editions.Edition(editions.FULL, RTX.trt)


def h100(edition):
    return SimpleNamespace(edition=edition, name="NVIDIA H100", is_hardware=True, architecture="sm90")


@pytest.mark.parametrize(
    ("version", "chosen"), [("10.13.0.35", editions.FULL), ("11.4.0", editions.FULL), ("10.9.0", editions.RTX)]
)
def test_the_full_edition_is_preferred_unless_it_is_too_old(monkeypatch, caplog, version, chosen):
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__=version, __spec__=True))
    monkeypatch.setattr(editions, "load_edition", editions.load_edition.__wrapped__)
    assert CudaDevice.edition.func(None).name == chosen
    assert ("needs 10.13 or later" in caplog.text) == (chosen == editions.RTX)


def test_a_data_centre_gpu_needs_the_full_edition():
    assert 'the extra "tensorrt"' in unsupported_by_edition(h100(RTX))
    assert unsupported_by_edition(h100(FULL)) is None


def test_its_plans_are_for_one_model_of_gpu_unless_hardware_compatible():
    assert targets_for(Options(), h100(FULL)) == ({"sm90 NVIDIA H100"}, ("sm90 NVIDIA H100",))
    _, targets = targets_for(Options(BuildOptions(hardware_compatible=True)), h100(FULL))
    config = SimpleNamespace()
    assert FULL.set_targets(config, targets)
    assert config.hardware_compatibility_level.name == "AMPERE_PLUS"


def test_it_is_asked_for_neither_a_kernel_cache_nor_its_own_graphs():
    assert FULL.attach_kernel_cache(object(), b"saved") is None
    assert FULL.use_own_cuda_graphs(object(), wanted=True) is False


@crashes_under_wine
def test_timings_come_back_from_a_build_and_damaged_ones_cost_nothing():
    """TensorRT-RTX still has the calls, so its builder can take the full edition's path."""
    code = """
    from trt_ep.compiler.builder.jobs import Toolchain
    from trt_ep.compiler.builder.messages import Job
    from trt_ep.gpu.edition import FULL, RTX, Edition, load_edition
    from trt_ep.graph.io.serialize import trivial_subgraph
    from trt_ep.spec.options import BuildOptions
    from trt_ep.spec.profiles import exactly

    toolchain = Toolchain(Edition(FULL, load_edition(RTX).trt), lambda phase: None)
    def build(timings):
        job = Job(trivial_subgraph().model, {}, BuildOptions(), (exactly(((1,),)),), (), timings)
        outcome, _ = toolchain.perform(job, {})
        print(outcome.error, bool(outcome.timing_cache))
        return outcome.timing_cache
    build(build(b"")[:5])
    """
    assert run_python(code, CUDA_VISIBLE_DEVICES="").split() == ["None", "True"] * 2


@pytest.mark.parametrize(("architecture", "targets"), [("sm86", ("sm86",)), ("sm130", RTX.portable_targets)])
def test_tensorrt_rtx_builds_for_the_sessions_own_gpu_and_tries_newer_ones(architecture, targets):
    gpu = SimpleNamespace(edition=RTX, name="GeForce", architecture=architecture)
    assert (unsupported_by_edition(gpu), targets_for(Options(), gpu)[1]) == (None, targets)
