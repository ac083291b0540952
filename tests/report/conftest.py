import shutil

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def opened(browser):
    """Opens a folder's report. It must ask for nothing else, and log nothing."""
    page = browser.new_page(viewport={"width": 1000, "height": 800}, offline=True)
    asked, logged, own = [], [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: logged.append(message.text))
    page.on("pageerror", logged.append)

    def open_report(folder):
        own.append((folder / "report.html").as_uri())
        page.goto(own[-1])
        return page

    yield open_report
    page.close()
    assert (asked, logged) == (own, [])
