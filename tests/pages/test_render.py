"""What every page shares."""

import subprocess
import sys

from trt_ep.pages.render import render


def test_the_base_page_holds_its_style_and_forbids_requests():
    page = render("base.html")
    assert page.startswith("<!doctype html>")
    assert "--tensorrt:" in page
    assert "default-src 'none'" in page


def test_jinja_is_imported_only_for_a_page():
    program = "import sys, trt_ep.pages.render, trt_ep.api.session; sys.exit('jinja2' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
