"""One function for each reader that trt_ep has.

Each takes any bytes, raises unless the reader behaves, and returns a word for what became of the input.

test_readers.py gives each a few seeded inputs. For a long search, install atheris and run:

    PYTHONPATH=.:tests python tests/fuzz/readers.py model -max_total_time=300
"""

import json
import math
import sys
import tempfile
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["trt_ep"]) if __name__ == "__main__" else nullcontext():
    import numpy as np
    import onnx
    from click.testing import CliRunner
    from mutations import Choices, edit_bytes, edit_json, edit_message
    from support import TWO_ENGINES, floats, make_model

    import trt_ep.compiler.foreign
    from trt_ep.api.tool_session import ToolSession
    from trt_ep.cli import main
    from trt_ep.compiler.builder.worker import Worker
    from trt_ep.compiler.compiler import Compiler
    from trt_ep.emulator import Emulator
    from trt_ep.spec.digest import digest
    from trt_ep.spec.options import Options, PlacementOptions
    from trt_ep.store.cache import entry as entries
    from trt_ep.store.compiled.manifest import CHECKSUM_BYTES, MANIFEST_KEY

ASSORTED = make_model(
    """(float[N,2,4,4] x, bool use) => (float[N,?] y, float[N,2,4,4] z) {
        c = Conv<pads=[1,1,1,1]>(x, w)  shape = Constant<value=int64[2]{0,-1}>()  flat = Reshape(c, shape)
        left, right = Split<axis=1>(flat)  y = local.Twice(left)  s = Add(x, sparse)
        z = If(use) <then_branch = a () => (float[N,2,4,4] a1) { a1 = Relu(s) },
                     else_branch = b () => (float[N,2,4,4] b1) { k = Constant<value_float=2.0>() b1 = Mul(s, k) }> }
    <domain: "local", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }""",
    domains=', "local": 1',
    w=floats(2, 2, 3, 3),
)
ASSORTED.graph.sparse_initializer.append(
    onnx.helper.make_sparse_tensor(
        onnx.numpy_helper.from_array(floats(2), "sparse"), onnx.numpy_helper.from_array(np.array([0, 3])), [4]
    )
)
KEYWORDS = {"device": "emulator", "min_engine_nodes": 1}
PROFILES = [{"N": (1, 2, 4)}]
BUILDER = Worker("tensorrt_rtx", Options(placement=PlacementOptions(build_timeout=20)), 0, lambda phase: None)


def works_or_is_refused(model, **keywords):
    """Returns "refused", "opened" or "worked", for how far the model got."""
    outcome = "refused"
    with suppress(trt_ep.TrtEpError), ToolSession(model, **KEYWORDS | keywords) as session:
        outcome = "opened"
        sizes = [[n for n in arg.shape if isinstance(n, int)] for arg in session.get_inputs()]
        if all(len(each) < 6 and math.prod(each) < 10_000 for each in sizes):
            with suppress(trt_ep.TrtEpError):
                session.run(None, session.sample_feed({}, {"N": (2,)} if "N" in str(session.get_inputs()) else {}))
                outcome = "worked"
        explanation = session.explain()
        assert (str(explanation) + explanation.to_dot() + explanation.to_html()).replace("\n", "").isprintable()
        json.loads(explanation.to_json()), session.get_modelmeta(), session.get_outputs()
    return outcome


def command_ends_cleanly(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.output.replace("\n", "").isprintable()
    return result.exit_code == 0


@cache
def seeds():
    """A compiled file, and the entries that its build left in the cache, by name and as a bundle."""
    with tempfile.TemporaryDirectory() as folder:
        compiler = trt_ep.ModelCompiler(None, TWO_ENGINES, cache_dir=folder, profiles=PROFILES, **KEYWORDS)
        compiled = compiler.compile_to_bytes()
        command_ends_cleanly("cache", "export", f"{folder}/bundle", "--cache-dir", folder)
        stored = {path.name: path.read_bytes() for path in sorted(Path(folder, "v1").glob("*.*"))}
        return compiled, stored, Path(folder, "bundle").read_bytes()


def model(data):
    choices = Choices(data)
    seed = choices.pick((ASSORTED, TWO_ENGINES))
    edited = edit_message(seed, choices) if choices.below(4) else edit_bytes(seed.SerializeToString(), choices)
    with mock.patch.object(Compiler, "_start_worker", return_value=BUILDER):  # A real one, started only once.
        return works_or_is_refused(edited, cache=False)


def compiled_file(data):
    choices, proto = Choices(data), onnx.load_from_string(seeds()[0])
    manifest = next(each for each in proto.metadata_props if each.key == MANIFEST_KEY)
    if (kind := choices.below(6)) < 3:
        manifest.value = json.dumps(edit_json(json.loads(manifest.value), choices))
    elif kind == 3:  # As another provider's.
        proto.ClearField("metadata_props")
        for each in (each for node in proto.graph.node for each in node.attribute if each.name == "source"):
            each.s = b"TensorrtExecutionProvider"
    edited = edit_message(proto, choices) if kind in (3, 4) else proto.SerializeToString()
    edited = edit_bytes(edited, choices) if kind == 5 else edited
    if kind != 3 and choices.below(8) < 7:
        edited = edited[:-CHECKSUM_BYTES] + digest(edited[:-CHECKSUM_BYTES]).encode()
    return works_or_is_refused(edited, device=Emulator(source=TWO_ENGINES), cache=False)


def cache_entry(data):
    choices, stored = Choices(data), dict(seeds()[1])
    name = choices.pick(list(stored))
    entry = entries.decode(stored[name], name)
    key, about, payloads = entry.header.key, entry.header.about, list(entry.payloads)
    if (kind := choices.below(4)) == 0:
        stored[name] = edit_bytes(stored[name], choices)
    elif kind == 1 or key.kind != "partitioning":  # From here on the checksums are right.
        header = json.dumps(edit_json(json.loads(entries.encode(key, about, payloads)[1]), choices)).encode()
        prefix = stored[name][:8] + len(header).to_bytes(4, "little") + bytes.fromhex(digest(header))
        stored[name] = b"".join([prefix, header, *payloads])
    else:
        payloads[0] = json.dumps(edit_json(json.loads(bytes(payloads[0])), choices)).encode()
        stored[name] = b"".join(entries.encode(key, about, payloads))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "v1").mkdir()
        for each, contents in stored.items():
            Path(folder, "v1", each).write_bytes(contents)
        assert command_ends_cleanly("cache", "list", "--cache-dir", folder)
        assert command_ends_cleanly("cache", "show", name[:12], "--cache-dir", folder)
        return works_or_is_refused(TWO_ENGINES, cache_dir=folder, profiles=PROFILES, build=False)


def bundle(data):
    choices, (_, stored, whole) = Choices(data), seeds()
    start = choices.pick((0, len(whole) - 500))  # The archive's directory is at its end.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bundle").write_bytes(whole[:start] + edit_bytes(whole[start:], choices))
        imported = command_ends_cleanly("cache", "import", f"{folder}/bundle", "--cache-dir", folder)
        assert {path.name: path.read_bytes() for path in Path(folder).glob("v1/*")} == (stored if imported else {})
    return "worked" if imported else "refused"


def http_request(data):
    from trt_ep.serve import protocol

    choices, binary = Choices(data), b"\1\0\0\0a"
    inputs = [
        {"name": "x", "datatype": choices.pick(list(protocol._ELEMENTS)), "shape": [2, 1], "data": [[1], [0]]},
        {"name": "y", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": len(binary)}},
        {"name": "z", "datatype": "FP16", "shape": [2], "data": [1.5, "NaN"]},
    ]
    fields = {"id": "1", "inputs": inputs, "outputs": [{"name": "y", "parameters": {"binary_data": True}}]}
    text = json.dumps(edit_json(fields, choices) if (is_json := choices.below(3)) else fields).encode()
    with suppress(trt_ep.InvalidArgument):
        body = text + binary if is_json else edit_bytes(text + binary, choices)
        request = protocol.read_request(body, choices.pick((str(len(text)),) * 8 + (None, "-5", "9" * 30)))
        json.loads(protocol.write_response("m", request, request.feeds)[0], parse_constant=sys.exit)
        return "worked"
    return "refused"


if __name__ == "__main__":
    if sys.argv[1] == "http_request":
        with atheris.instrument_imports(include=["trt_ep"]):
            import trt_ep.serve

    def fuzz_one(data):
        globals()[sys.argv[1]](data)

    atheris.Setup([sys.argv[0], "-max_len=64", "-len_control=0", *sys.argv[2:]], fuzz_one)
    atheris.Fuzz()
