import re
import shutil

import numpy as np
import pytest

import fusewright as fw
from tests.explaining import programs

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: run .ci/browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "</template></svg></title></script><img src=x onerror=\"document.title='run'\">{{7*7}}'&"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-first-run", *OFFLINE]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens HTML from a file. The page must ask for nothing else, and report no error."""
    path, page, requests, errors = tmp_path / "report.html", browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_page(html):
        path.write_text(html)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert (requests, errors) == ([path.as_uri()], [])


def test_a_click_shows_a_kernel(opened, centred):
    report = fw.explain(centred()).measured(0)
    page, kernel = opened(report.html()), report.kernels[1]
    assert (page.locator(".kernel").count(), page.locator(".edge").count()) == (2, 1)
    page.locator(".kernel").nth(1).click()
    page.get_by_text("Generated code").click()
    shown = page.inner_text("aside")
    for text in kernel.not_fused[0].reason, kernel.schedule, "times the floor", "ReduceMax":
        assert text in shown
    assert page.text_content("aside [data-listing]") == kernel.code.listing["text"]
    page.click("aside li button")
    assert page.inner_text("aside h2") == "kernel 0"


def test_names_stay_text_inside_a_notebook(opened, centred):
    page = opened(fw.explain(centred(MARKUP, MARKUP))._repr_html_())
    frame = page.frame_locator("iframe")
    assert frame.locator("h1").inner_text() == MARKUP
    assert f"in0 ({MARKUP})" in frame.locator("aside").inner_text()
    assert frame.locator("img").count() == page.locator("img").count() == 0
    frame.locator(".kernel").nth(1).click()
    assert frame.locator("aside h2").inner_text() == "kernel 1"


def test_one_kernel_is_found_among_hundreds(opened):
    report = programs.deep_model(300)
    page = opened(report.html())
    assert page.locator(".kernel").count() == len(report.kernels) >= 300
    assert "MatMul /layer." in page.inner_text("tbody tr.selected:visible:first-child")
    page.click("[data-view=graph]")
    assert page.evaluate("const m = document.querySelector('main'); m.scrollWidth <= m.clientWidth")
    page.fill("#filter", "layer.250/")
    assert page.inner_text("#found") == f"1 of {len(report.kernels)}"
    sync_api.expect(page.locator(".kernel.selected")).to_be_in_viewport()
    assert "MatMul /layer.250/dense" in page.inner_text("aside")
    page.click("[data-view=table]")
    assert page.locator("tbody tr").count() < 5
    assert int(page.inner_text("tbody tr:visible td:nth-child(2)")) >= 298


def test_a_kernel_inside_a_branch_can_be_chosen(opened):
    page = opened(programs.iteration().html())
    page.locator(".kernel", has_text="tanh").click()
    assert re.fullmatch(r"kernel \d+\.\d+\.\d+", page.inner_text("aside h2"))
    inner, outer = (page.locator(x).first.bounding_box() for x in (".selected rect", ".nest rect"))
    for start, length in (("x", "width"), ("y", "height")):
        assert outer[start] < inner[start] < outer[start] + outer[length] - inner[length]


def test_the_table_sorts(opened, centred):
    page = opened(fw.explain(centred()).html())
    page.click("[data-view=table]")
    page.get_by_role("button", name="Moved", exact=True).click()
    assert page.locator("tbody b").all_inner_texts() == ["kernel 1", "kernel 0"]


def test_a_function_is_listed_line_by_line(opened):
    def noisy(x):
        y = np.exp(x) + 1
        print("<b>", end="")
        return np.tanh(y) * 2

    page = opened(fw.explain(noisy, np.ones(100_000)).html())
    (left,) = page.locator(".listing .python code").all_inner_texts()
    assert left.strip() == 'print("<b>", end="")'
    assert page.locator(".listing .compiled").count() == 2
