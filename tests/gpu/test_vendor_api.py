"""Every vendor name and arity that the product or the emulator uses, against the vendor's own bindings."""

import inspect
import json
import re
from functools import reduce

import pytest
import tensorrt_rtx
from cuda.bindings import driver, runtime
from support import ROOT
from vendor_uses import cuda_uses, tensorrt_uses

from trt_ep.emulator import context, cudart, engine
from trt_ep.emulator.driver import CudaDriver

# The full edition cannot be installed everywhere, so what its bindings say of the names in use is recorded.
RECORDED = json.loads((ROOT / "tests/gpu/full_edition_api.json").read_text())
RTX_ONLY = re.compile(
    "ComputeCapability|compute_capabilit|Specialization|specialization|CudaGraphStrategy|cuda_graph_strategy|RuntimeCache|runtime_cache"
)
USES, OTHER_CALLS = tensorrt_uses()
STAND_INS = {
    engine.Runtime: "Runtime",
    engine.CudaEngine: "ICudaEngine",
    engine.RuntimeConfig: "IRuntimeConfig",
    engine.RuntimeCache: "IRuntimeCache",
    context.ExecutionContext: "IExecutionContext",
}


def overloads(docstring):
    """The parameters of each signature in a pybind11 docstring. A default is marked by a trailing `=`."""
    found = []
    for listed in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", docstring or "", re.MULTILINE):
        parameters = re.split(r", (?=\w+: )", listed)
        found.append([p.split(":")[0] + "=" * (" = " in p) for p in parameters if p and not p.startswith("self:")])
    return found


def installed(name):
    """In the form of the record: "r" or "rw" for a property, or else a list of overloads."""
    member = reduce(getattr, name.split("."), tensorrt_rtx)
    if isinstance(member, property):
        return "rw" if member.fset else "r"
    return overloads(member.__init__.__doc__ if isinstance(member, type) else member.__doc__ * callable(member))


def methods(stand_in):
    return {
        name: list(inspect.signature(member).parameters)[1:]
        for name, member in inspect.getmembers(stand_in)
        if not name.startswith("_") and callable(member)
    }


@pytest.fixture(params=["tensorrt_rtx", *RECORDED])
def lookup(request):
    """Gives None for a name that this edition is never asked for."""
    if request.param == "tensorrt_rtx":
        return installed
    return lambda name: None if RTX_ONLY.search(name) else RECORDED[request.param][name]


def test_tensorrt_has_each_name_and_takes_its_arguments(lookup):
    assert len(USES) > 90
    for use in USES:
        if (found := lookup(use.name)) is None:
            assert (
                use.file == "gpu/edition.py"
                or use.file.startswith("emulator/")
                or use.name == "IRuntimeCache.serialize"
            )
        elif use.arguments is not None:
            assert any(sum("=" not in p for p in each) <= use.arguments <= len(each) for each in found), use
        elif use.assigned:
            assert found == "rw", use


def test_no_call_into_tensorrt_escapes_that_check():
    classes = (member for member in vars(tensorrt_rtx).values() if isinstance(member, type))
    distinctive = {name for each in classes for name in vars(each) if re.match("[a-z]+_[a-z]", name)}
    namesakes = {
        ("graph/shapes/corrections.py", "set_shape"),
        ("graph/shapes/infer.py", "infer_shapes"),
        ("graph/io/serialize.py", "infer_shapes"),
        ("verify/footprint.py", "infer_shapes"),
        ("emulator/facade.py", "deserialize_cuda_engine"),
        ("engines/manager.py", "has_overflowed"),
    }
    assert {(file, name) for file, name in OTHER_CALLS if name in distinctive} == namesakes


def test_the_record_holds_only_what_is_used():
    emulated = {f"{owner}.{name}" for stand_in, owner in STAND_INS.items() for name in methods(stand_in)}
    used = {name for name in emulated | {use.name for use in USES} if not RTX_ONLY.search(name)}
    assert [set(record) for record in RECORDED.values()] == [used, used]


def test_the_emulator_has_tensorrts_parameters(lookup):
    for stand_in, owner in STAND_INS.items():
        for name, parameters in methods(stand_in).items():
            if (found := lookup(f"{owner}.{name}")) is not None:
                assert len(parameters) in map(len, found), (name, found)


def test_cuda_has_each_name_and_takes_its_arguments():
    enums = [member for member in vars(runtime).values() if hasattr(member, "__members__")]
    members = {name for each in enums for name in each.__members__}
    uses = cuda_uses()
    assert len(uses) > 60
    for use in (use for use in uses if use.name not in members):
        found = reduce(getattr, use.name.split("."), runtime if use.name.startswith("cuda") else driver)
        if use.arguments is not None and not isinstance(found, type):
            inspect.signature(found).bind(*range(use.arguments))


@pytest.mark.parametrize(("stand_in", "module"), [(cudart.CudaRuntime, runtime), (CudaDriver, driver)])
def test_the_emulator_has_cudas_parameters(stand_in, module):
    ours = methods(stand_in)
    assert ours == {name: list(inspect.signature(getattr(module, name)).parameters) for name in ours}
