"""kiln inspect --html, in Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest
from helpers import kiln, make_model, node, noise

HOSTILE = '</script><img src=x onerror="document.body.remove()"><!--&amp;'


@pytest.fixture
def model(tmp_path):
    nodes = [node("MatMul", [HOSTILE, "w"], "t", name=f"{HOSTILE}1"), node("MatMul", "t w", name=f"{HOSTILE}2")]
    (tmp_path / "m.onnx").write_bytes(make_model(nodes, {HOSTILE: [4, 8]}, "y t", {"w": noise(8, 8)}))
    kiln("inspect", tmp_path / "m.onnx", "--html", tmp_path / "page.html")
    return tmp_path / "m.onnx"


def test_the_page_is_self_contained(model):
    page = model.with_name("page.html").read_text()
    assert "<img" not in page
    assert not re.search(r"<[^>]*\b(src|href)=", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_shows_every_layer_and_names_stay_text(model, tmp_path):
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", *offline, "--dump-dom"]
    document = subprocess.check_output([*command, tmp_path / "page.html"], text=True, timeout=120)
    layers = json.loads(kiln("inspect", model, "--json").stdout)["layers"]
    assert len(re.findall(r'<g class="layer', document)) == len(layers)
    for layer in layers:
        assert f">{html.escape(layer['name'], quote=False)}</td>" in document
    assert re.search(r'<td class="number">[0-9.]+ (µs|ms)</td>', document)
