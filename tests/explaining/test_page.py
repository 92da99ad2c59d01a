"""The report as a page."""

import html
import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import ONE_ENGINE, TWO_ENGINES, floats, make_model, rows
from systems import IS_WINDOWS

from trt_ep.cli import main

MARKUP = "\"'><script>alert(1)</script><img src=x onerror=y>{{7*7}}\u202e"
ATTENTION = make_model(
    """(float[1,2,32,16] q, float[1,2,16,32] k, float[1,2,32,16] v) => (y) {
    s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, v)  h = MatMul(a, w)  y = Tanh(h) }""",
    w=floats(16, 16),
)


class Page(HTMLParser):
    """What a browser would make of a page. `shown` has only the text that is not folded away."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.words, self.shown = set(), set(), [], []
        self._open = []
        self._inside = None
        self.feed(source)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "details":
            self._open.append("open" in dict(attributes))
        if tag in ("style", "summary"):
            self._inside = tag

    def handle_endtag(self, tag):
        if tag == "details":
            self._open.pop()
        if tag == self._inside:
            self._inside = None

    def handle_data(self, data):
        if self._inside != "style":
            self.words += data.split()
            if all(self._open[:-1] if self._inside else self._open):
                self.shown += data.split()


def named(model, names):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for node, name in zip(copy.graph.node, names, strict=True):
        node.name = name
    return copy


@pytest.mark.small_engines
def test_it_has_the_cuts_the_ranges_and_the_checks(open_emulated):
    session = open_emulated(TWO_ENGINES, profiles=[{"N": (1, 2, 4)}], on_new_shape="fallback", verify=True)
    for count in (3, 3, 9):
        session.run(None, rows(count))
    text = Page(session.explain().to_html()).text
    for expected in (
        "Emulated, with no GPU",
        "d (Det) step 2 Why TensorRT refuses it",
        "↓ 48 B to the fallback",
        "↓ 12 B to TensorRT",
        "the fallback has answered 1 of 3 runs",
        "of scratch at the largest shapes",
        "N x[0] 1 to 4 3 to 9 , usually 3 outside the range",
        "Step 1: verified",
    ):
        assert expected in text


@pytest.mark.parametrize("exporter", ["traced", "dynamo"])
def test_an_engines_modules_have_their_precision_and_attention(open_emulated, exporter):
    modules = ["attention"] * 3 + ["head"] * 2
    model = named(ATTENTION, [f"/block.0/{module}/node{at}" for at, module in enumerate(modules)])
    if exporter == "dynamo":
        for node, module in zip(model.graph.node, modules, strict=True):
            node.name = node.output[0]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", f"block.0.{module}", "call"]))

    def parts(**keywords):
        explanation = open_emulated(model, **keywords).explain()
        (block,) = explanation.partitions[0].modules
        assert block.name == "block.0"
        found = [(each.name, each.precisions, each.fused_attentions, each.unfused_attentions) for each in block.parts]
        return found, Page(explanation.to_html()).text

    found, text = parts()
    assert found == [("attention", ("fp32",), 0, 1), ("head", ("fp32",), 0, 0)]
    assert "fp32 1 not fused" in text
    cold = parts(precision="fp16", keep_fp32=[model.graph.node[3].name])
    assert cold[0][0] == ("attention", ("fp16",), 1, 0)
    assert cold[0][1][1][0] == "fp32"
    assert "fp16 1 fused" in cold[1]
    assert parts(precision="fp16", keep_fp32=[model.graph.node[3].name]) == cold  # This one is from the cache.


@pytest.mark.small_engines
def test_names_stay_text_and_nothing_is_fetched(open_emulated, tmp_path):
    file_name = "&amp;.onnx" if IS_WINDOWS else "<b>&amp;.onnx"  # Windows allows no brackets there.

    def page_with(mark):
        model = named(TWO_ENGINES, [f"/{mark.replace('/', '')}{at % 2}/{mark}{at}" for at in range(7)])
        model.graph.input[0].name = model.graph.node[0].input[0] = f"x{mark}"
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"N{mark}"
        onnx.save(model, path := tmp_path / file_name)
        session = open_emulated(path)
        session.run(None, {f"x{mark}": floats(2, 8)})
        return session.explain().to_html()

    source = page_with(MARKUP)
    page, plain = Page(source), Page(page_with("a/b"))
    assert page.tags <= plain.tags
    assert page.attributes == plain.attributes
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert [word for word in ("url(", "@import", "://", "\u202e") if word in source] == []
    shown = MARKUP.replace("\u202e", r"\u202e")
    assert f"{shown}4 (Det)" in page.text  # These are a node, an input and a module.
    assert f"x{shown}[0]" in page.text
    assert f"{shown.replace('/', '')}1" in page.text
    assert file_name in page.text


def test_a_notebook_gets_the_page_in_a_frame_that_runs_no_script(open_emulated):
    explanation = open_emulated(ONE_ENGINE).explain()
    shown = explanation._repr_html_()
    assert (Page(shown).tags, "sandbox" in Page(shown).attributes) == ({"iframe"}, True)
    assert html.unescape(shown.partition('srcdoc="')[2].partition('"')[0]) == explanation.to_html()


@pytest.mark.parametrize("cut_every", [pytest.param(50, marks=pytest.mark.large), 0])
@pytest.mark.small_engines
def test_it_stays_short_for_5000_nodes(open_emulated, cut_every):
    ops = ["Hardmax" if cut_every and at % cut_every == 7 else ("Tanh", "Neg")[at % 2] for at in range(5000)]
    lines = " ".join(f"t{at + 1} = {op}(t{at})" for at, op in enumerate(ops))
    model = make_model(f"(float[N,8] t0) => (float[N,8] t5000) {{ {lines} }}")
    # Every fifth layer has a module of another name, so that not all of them can be shown as one.
    names = [f"/layers.{at // 10}/{'odd' if at % 50 == 3 else 'part'}{at % 10}/node" for at in range(5000)]
    explanation = open_emulated(named(model, names), exclude_ops=["Hardmax"]).explain()
    source = explanation.to_html()
    assert len(Page(source).shown) < 1200
    assert len(source) < 300_000
    assert sum(module.nodes for part in explanation.partitions for module in part.modules) == 5000 - ops.count(
        "Hardmax"
    )


def test_layers_that_are_alike_are_shown_once(open_emulated):
    lines = " ".join(f"t{at + 1} = {'Neg' if at < 4 else 'MatMul'}(t{at}{'' if at < 4 else ', w'})" for at in range(5))
    model = make_model(f"(float[N,8] t0) => (t5) {{ {lines} }}", w=floats(8, 8))
    (engine,) = open_emulated(named(model, [f"/layers.{at}/node" for at in range(5)])).explain().partitions
    found = [(module.name, module.nodes, module.repeats) for module in engine.modules]
    assert found == [("layers.0 to layers.3", 4, 4), ("layers.4", 1, 1)]


def test_the_command_writes_it_and_spares_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(ONE_ENGINE, "one.onnx")

    def explain(flags):
        return CliRunner().invoke(main, f"explain one.onnx --device emulator {flags}", catch_exceptions=False)

    for _ in ("cold", "warm"):
        assert json.loads(explain("--html page.html --json").stdout)["emulated"]
        text = Page((tmp_path / "page.html").read_text("utf-8")).text
        assert "Step 1: verified" in text
        assert "no run yet" not in text
    assert "Cannot write" in explain("--html absent/page.html").stderr
    assert explain("--html one.onnx").exit_code == 2
    assert onnx.load("one.onnx") == ONE_ENGINE


def test_a_product_of_symmetric_int8_operands_is_said_to_be_in_int8(open_emulated):
    model = make_model(
        """(float[32,64] x) => (y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        w = DequantizeLinear(codes, s, z)  y = MatMul(d, w) }""",
        s=np.float32(0.05),
        z=np.int8(0),
        codes=(floats(64, 64) * 20).astype(np.int8),
    )
    (engine,) = open_emulated(model).explain().partitions
    assert {module.name: module.precisions for module in engine.modules}["MatMul"] == ("int8",)
