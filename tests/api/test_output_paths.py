"""Where a session writes the compiled file that it is asked for."""

from pathlib import Path

import onnx
import pytest
from support import STATIC

import trt_ep
from trt_ep.errors import OptionError


@pytest.fixture
def dump(open_emulated, tmp_path, monkeypatch):
    """Saves a model under the name, and opens it with the path as a provider option."""
    monkeypatch.chdir(tmp_path)

    def dumper(name, path, **more):
        onnx.save(STATIC, name)
        given = {"trt_dump_ep_context_model": True, "trt_ep_context_file_path": path, **more}
        open_emulated(name, providers=[("TensorrtExecutionProvider", given)])

    return dumper


@pytest.mark.parametrize(
    ("folder", "cache"),
    [
        ("engines", ""),
        ("a.b/.engines", ""),
        ("trt-10.13", ""),
        ("engines.d/", ""),
        ("engines", "engines"),
        ("engines.d", "./engines.d/cache"),
    ],
)
def test_a_new_folder_gets_a_file_for_each_model(dump, folder, cache):
    for name in ("first.onnx", "second.onnx"):
        dump(name, folder, trt_engine_cache_path=cache)
    assert sorted(path.name for path in Path(folder).glob("*.onnx")) == ["first_ctx.onnx", "second_ctx.onnx"]


def test_the_session_entry_may_name_a_new_folder(open_emulated, tmp_path):
    onnx.save(STATIC, tmp_path / "model.onnx")
    options = trt_ep.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(tmp_path / "engines"))
    open_emulated(tmp_path / "model.onnx", options)
    assert (tmp_path / "engines/model_ctx.onnx").is_file()


@pytest.mark.parametrize("path", ["new/out.onnx", "out.ctx"])
def test_a_path_with_an_extension_is_the_file(dump, path):
    dump("model.onnx", path)
    assert Path(path).is_file()


def test_a_file_in_the_folders_place_is_named_and_kept(dump):
    Path("engines").write_text("mine")
    with pytest.raises(OptionError, match="engines is a file, not a folder"):
        dump("model.onnx", "engines")
    assert Path("engines").read_text() == "mine"
