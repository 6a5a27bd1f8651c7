import shutil

import numpy as np
import pytest

import nndump
from nndump.analysis.results import Cause, Finding, LayerRef
from nndump.report.html import layers as page_layers
from tests.paths import SAMPLES
from tests.reports import made


@pytest.fixture(scope="module")
def tab():
    api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1360, "height": 1000}, offline=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Open a result's page. Anything on the console, and any request for another file, fails the test."""
    path, problems = tmp_path / "page.html", []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
        "request": lambda request: request.url == path.as_uri() or problems.append(request.url),
    }

    def show(result, **options):
        nndump.export(result, path, force=True, **options)
        tab.goto(path.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not problems


def selected(page):
    return page.locator("#panel h3").first.text_content()


def style(page, selector, name):
    return page.eval_on_selector(selector, f"element => getComputedStyle(element).{name}")


def test_a_fault_by_mouse(show, fault):
    page = show(fault)
    assert "reverse channel order" in page.inner_text("#verdict")
    assert selected(page) == "Convolution2d #29"
    frame, node = (page.locator(selector).bounding_box() for selector in ("#graph", ".node.selected"))
    assert frame["y"] < node["y"] < frame["y"] + frame["height"] - node["height"]
    assert page.locator("#chart .band, #chart .line, #chart .fault").count() == 3

    page.locator(".node", has_text="#30").click()
    assert selected(page) == "Addition #30"
    assert page.locator("#panel h4").all_text_contents() == [
        *("Reference", "Candidate", "Error", "Error per channel", "Histogram of errors", "Worst elements"),
        *("Parameters", "Tensors", "Quantization"),
    ]
    row = next(row for row in fault.networks[0].layers if row.layer.candidate_guid == 30)
    error = np.abs(np.subtract(*row.values()))
    worst = tuple(map(int, page.locator(".worst td").first.text_content().split(",")))
    assert error[worst] == error.max()

    fills = set()
    for way in ("error", "time", "backend"):
        page.click(f"#coloring [value={way}]")
        fills.add(style(page, ".node.selected path", "fill"))
    assert len(fills) == 3

    before = page.locator(".node.selected").bounding_box()
    page.mouse.move(frame["x"] + 10, frame["y"] + 100)
    page.mouse.down()
    page.mouse.move(frame["x"] + 50, frame["y"] + 100)
    page.mouse.up()
    assert page.locator(".node.selected").bounding_box()["x"] == pytest.approx(before["x"] + 40, abs=1)

    page.locator("#chart").click(position={"x": 62, "y": 80})
    assert selected(page) == "Convolution2d #25"

    page.locator("#tensors .link").first.click()
    assert "Output" in selected(page)
    page.select_option("#view", label="Request 1")
    assert "29.9 dB" in page.inner_text("#panel")


def test_a_fault_by_keyboard_in_either_theme(show, fault):
    page = show(fault)
    page.keyboard.type("/softmax")
    assert (selected(page), page.inner_text("#matches")) == ("Softmax #46", "1 found")
    for _ in range(4):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "graph"
    page.keyboard.press("ArrowUp")
    assert selected(page) == "FullyConnected #45"
    width = page.locator(".node.selected").bounding_box()["width"]
    page.keyboard.press("+")
    assert page.locator(".node.selected").bounding_box()["width"] > 1.2 * width
    page.keyboard.press("f")
    page.press("#chart", "ArrowLeft")
    assert selected(page) == "Activation #28"

    light = style(page, "body", "backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert style(page, "body", "backgroundColor") != light
    page.press("#theme", "Enter")
    assert style(page, "body", "backgroundColor") == light
    page.emulate_media(color_scheme="light")


def test_names_stay_text(show):
    page = show(made.awkward())
    for name in made.AWKWARD:
        shown = name.replace("\x1b", "\\x1b")
        assert selected(page).endswith(f'"{shown}"')
        for part in (".node.selected", "#verdict", "#gaps"):
            assert shown in page.text_content(part)
        page.press("#graph", "ArrowDown")
    assert not page.locator("#bold").count()


def test_the_shared_awkward_names(show, shared):
    result = nndump.check(shared / "graphs" / "awkward_names")
    drawn = show(result).text_content("#graph")
    assert all(layer.name in drawn for layer in result.networks[0].graph)


def test_without_layer_values_the_output_stands_in(show):
    page = show(nndump.check(SAMPLES / "stock_bad_kernel"))
    assert selected(page).startswith("Convolution2d")
    assert "Output" in page.inner_text(".symptom h3")
    assert page.locator(".symptom .mosaic").count() == 3


def test_layers_are_listed_when_layout_runs_out_of_time(show, monkeypatch):
    monkeypatch.setattr(page_layers, "LAYOUT_SECONDS", 1e-6)
    first, second = made.chain(["a"]), made.chain(["b", "c"])
    finding = Finding(Cause.KERNEL, "is wrong", LayerRef.of(None, second[2]), 1)
    page = show(made.comparison(made.network(first), made.network(second, [finding], number=1)))
    assert "listed, not drawn" in page.inner_text("#graph-note")
    assert selected(page) == 'Convolution2d #2 "c"'
    page.click("#networks button >> nth=0")
    page.click(".list .node >> nth=1")
    assert selected(page) == 'Convolution2d #1 "a"'


def test_a_deep_network_opens_on_its_fault_and_search_reaches_the_far_end(show):
    layers = made.chain([f"conv{number}." for number in range(1, 120)])
    finding = Finding(Cause.KERNEL, "is wrong", LayerRef.of(None, layers[80]))
    page = show(made.comparison(made.network(layers, [finding])), values=False)
    page.click("#layer-81")
    assert selected(page) == 'Convolution2d #81 "conv81."'
    page.fill("#search", "conv3.")
    page.click("#layer-4")
    assert selected(page) == 'Convolution2d #4 "conv4."'
    assert page.locator("#layer-4 text").first.is_visible()
    page.press("#graph", "0")
    assert not page.locator(".node.far").count()


def test_results_with_no_network(show):
    values = np.arange(40.0)
    page = show(nndump.diff(values, np.where(values == 7, np.nan, values)))
    assert page.locator(".worst td").all_text_contents() == ["7", "7", "nan", "nan"]
    assert "cannot be paired" in show(nndump.diff(values, values[1:])).inner_text("#panel")
    assert not show(nndump.diff(values, -values), values=False).locator("canvas").count()
    assert "Nothing could be compared" in show(made.comparison()).inner_text("h1")


def test_a_profile_opens_on_its_slowest_layer(show):
    timing = nndump.profile(SAMPLES / "int8", against=SAMPLES / "float")
    page = show(timing)
    assert selected(page) == timing.ranked[0].label
    assert page.locator("#changes tbody tr").count() == len(timing.against.layers) + 1
    page.locator("#profile .link").nth(1).click()
    assert selected(page) == timing.ranked[1].label
