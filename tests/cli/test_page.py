"""kiln inspect --html, in Chromium."""

import json
import re
import shutil

import pytest
from browser import Browser
from helpers import kiln, make_model, node, noise

HOSTILE = '</script><img src=x onerror="document.body.remove()"><!--&amp;'


LONG_NAME = "/encoder/layers.11/" + "self_attention_" * 6
ACTIVATIONS = ["Relu", "Sigmoid", "Tanh", "Softsign", "HardSwish", "Softplus"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "m.onnx"
    nodes = [node("MatMul", [HOSTILE, "w"], "t0", name=HOSTILE)]
    nodes += [node(op, f"t{i}", f"t{i + 1}") for i, op in enumerate(ACTIVATIONS)]
    nodes += [node("MatMul", f"t{i} w", f"t{i + 1}", name=f"{LONG_NAME}{i}") for i in range(6, 26)]
    path.write_bytes(make_model(nodes, {HOSTILE: [4, 8]}, [f"t{i}" for i in range(6, 27)], {"w": noise(8, 8)}))
    kiln("inspect", path, "--device", "cpu", "--html", path.with_name("page.html"))
    return path


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def page(browser, model):
    browser.call("Page.navigate", url="about:blank")
    browser.open(model.with_name("page.html"))
    return browser


def test_the_page_is_self_contained(model):
    page = model.with_name("page.html").read_text()
    assert "<img" not in page
    assert not re.search(r"<[^>]*\b(src|href)=", page)


def test_every_label_is_whole_and_stays_text(page, model):
    layers = json.loads(kiln("inspect", model, "--device", "cpu", "--json").stdout)["layers"]
    assert page.each("td:nth-child(2)", "e.textContent") == [layer["name"] for layer in layers]
    assert all(page.each("td", "e.scrollWidth <= e.clientWidth"))
    assert all(re.fullmatch("[0-9.]+ (µs|ms)", text) for text in page.each("td:nth-child(6)", "e.textContent"))
    labels = page.each("#graph g", "[...e.querySelectorAll('.label')].map(line => line.textContent).join('')")
    assert labels[:2] == [HOSTILE, " + ".join(["MatMul", *ACTIVATIONS])]
    assert len(page.each(".layer", "1")) == len(layers)
    size = "(box => [box.width, box.height])({}.getBBox())".format
    assert page.each("#graph g", size("e")) == page.each("#graph g", size("e.querySelector('rect')"))


def test_search_narrows_the_list_and_steps_through_the_graph(page):
    page.press("/", *"LAYERS.11 _2")
    assert page.each("#found", "e.value")[0].startswith("6 of 21 layers")
    assert page.each("tbody tr:not([hidden]) td:nth-child(2)", "e.textContent") == [
        f"{LONG_NAME}{i}" for i in range(20, 26)
    ]
    assert len(page.each(".layer.missed", "1")) == 15
    page.press("Enter")
    assert page.each("#details h2", "e.textContent") == [f"{LONG_NAME}21"]
    assert page.box("#graph")["top"] < page.middle("g.chosen")["y"] < page.box("#graph")["bottom"]


def test_zoom_by_buttons_and_about_the_pointer(page):
    height = page.box("svg")["height"]
    page.click("#in")
    assert page.box("svg")["height"] == pytest.approx(1.25 * height, abs=1)
    page.click("#fit")
    assert page.box("svg")["height"] <= page.box("#graph")["height"] < height
    page.click("#zoom")
    page.press("/", *"_15")
    before = page.middle("g.chosen")
    page.call("Input.dispatchMouseEvent", type="mouseWheel", deltaX=0, deltaY=-300, modifiers=2, **before)
    page.wait_for("document.querySelector('#zoom').textContent == '195%'")
    assert page.middle("g.chosen") == pytest.approx(before, abs=3)
