"""The page of `trt-ep bench --html`, and the flags that name a decoder's inputs."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from decoders import ATTENTION, decoder
from support import STATIC, floats, make_model

from trt_ep.api.binding import IOBinding
from trt_ep.cli import main
from trt_ep.pages.bench import Measurement, bench_page

# Its outputs are not in the order of its inputs, and none has a usual name.
UNUSUAL = make_model(
    """(float[B,1,P,4] old_k, float[B,1,P,4] old_v, int64[B,S] tokens, int64[B,T] seen, int64[S] at, float[4] bias)
    => (float[B,1,T,4] new_v, float[B,9] scores, float[B,1,T,4] new_k) {
        e = Gather(table, tokens)  p = Gather(table, at)  ep = Add(e, p)  x = Add(ep, bias)  h = Unsqueeze(x, one)
        new_k = Concat<axis=2>(old_k, h)  n = Neg(h)  new_v = Concat<axis=2>(old_v, n)
        m = Cast<to=1>(seen)  row = Unsqueeze(m, middle)  mixed = MatMul(row, new_v)
        flat = Squeeze(mixed, middle)  scores = MatMul(flat, head) }""",
    table=floats(9, 4),
    head=floats(4, 9),
    one=[1],
    middle=[1, 2],
)
NAMED = "--ids-input tokens --mask-input seen --positions-input at --kv-cache old_*=new_* --shape bias=4"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(UNUSUAL, "unusual.onnx")


def bench(line, status=0):
    result = CliRunner().invoke(main, f"bench {line} --device emulator", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def plot_of(page):
    return ElementTree.fromstring(re.search("<svg.*</svg>", page, re.DOTALL)[0])


def test_the_page_has_a_point_for_each_row_and_says_that_it_is_emulated():
    onnx.save(STATIC, "a&b.onnx")
    rows = json.loads(bench("a&b.onnx --threads 2,1 --seconds 0 --json --html page.html").stdout)
    page = Path("page.html").read_text("utf-8")
    lines = [[title.text for title in line.iter("title")] for line in plot_of(page).iter("g")]
    assert [line[0].partition(":")[0] for line in lines][:3] == [
        "trt_ep shared",
        "trt_ep per_thread",
        "bare TensorRT loop",
    ]
    assert sorted(title for line in lines for title in line) == sorted(
        f"{row['runner']}: {row['p50_ms']:.3f} ms, {row['runs_per_second']:.1f} runs per second" for row in rows
    )
    assert "a&amp;b.onnx, emulated</title>" in page
    assert "Emulated: not a GPU's times" in plot_of(page).itertext()


@pytest.mark.parametrize("values", [(1.0, 1.0), (0.004, 0.0041), (0.01, 100.0, 90000.0)])
def test_points_lie_where_the_axes_labels_say(values):
    points = [Measurement("<b>", "a GPU", 1, value, 2 * value, 1000 / value) for value in values]
    page = bench_page("m", "x", points, ((), ()), is_emulated=False)
    plot = plot_of(page)
    for axis, anchor, offset, wanted in (("x", "middle", 0, 1000 / np.array(values)), ("y", "end", 4, values)):
        labels = [text for text in plot.findall("text") if text.get("text-anchor") == anchor and text.text[0].isdigit()]
        pixels = [float(label.get(axis)) - offset for label in labels]
        ticks = np.log([float(label.text.replace(",", "")) for label in labels])
        drawn = [float(dot.get(f"c{axis}")) for dot in plot.iter("circle")]
        np.testing.assert_allclose(drawn, np.interp(np.log(wanted), ticks, pixels), atol=0.2)
        assert min(pixels) < min(drawn) <= max(drawn) < max(pixels)
    assert [word for word in ("<b>", "mulat") if word in page.partition("<body>")[2]] == []


def test_decoding_is_plotted_by_the_token():
    onnx.save(decoder(ATTENTION, 1), "decoder.onnx")
    bench("decoder.onnx --decode 2 --shape new=4 --html page.html")
    plot = plot_of(Path("page.html").read_text("utf-8"))
    assert "Throughput, in tokens per second" in plot.itertext()
    assert len(list(plot.iter("circle"))) >= 3


def test_flags_name_a_decoders_inputs(monkeypatch):
    bound, bind = {}, IOBinding.bind_cpu_input

    def record(binding, name, array):
        bound.setdefault(name, []).append(array.tolist())
        bind(binding, name, array)

    monkeypatch.setattr(IOBinding, "bind_cpu_input", record)
    rows = json.loads(bench(f"unusual.onnx --decode 2 --shape S=3 --json {NAMED}").stdout)
    assert [rows[0]["runner"], rows[-1]["runner"]] == ["trt_ep, cache growing", "onnxruntime CPU, cache growing"]
    assert bound["at"][:3] == [[0, 1, 2], [3], [4]]
    assert bound["seen"][:3] == [[[1] * length] for length in (3, 4, 5)]
    assert [np.shape(ids) for ids in bound["tokens"][:3]] == [(1, 3), (1, 1), (1, 1)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--decode 2", "no input 'input_ids'. Name the right one with --ids-input"),
        ("--decode 2 --ids-input tokens", "does not know what to feed to seen, at, bias. Name each with --mask-input"),
        ("--decode 2 --ids-input at", "--ids-input needs an input of rank 2, and 'at' has rank 1"),
        ("--decode 2 --ids-input tokens --mask-input tokens", "one input for two parts"),
        (f"--decode 2 {NAMED} --kv-cache past*=present*", "matches no input"),
        (f"--decode 2 {NAMED} --kv-cache old_k=newk", "there is no output 'newk'. Did you mean"),
        (f"--decode 2 {NAMED} --kv-cache old_*=new_k", "with one * on each side or none"),
        ("--ids-input tokens", "need --decode"),
    ],
)
def test_a_name_that_is_missing_or_wrong_gets_the_flag_to_give(flags, cause):
    assert cause in bench(f"unusual.onnx {flags}", 2).stderr
