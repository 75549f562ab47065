"""The page in headless Chromium."""

import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import BLANK, MARKUP, photo, serving

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server():
    with serving(max_body=1_000_000) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")
        browser.close()


@pytest.fixture
def page(tab, server):
    """Every test also checks that no script failed and that nothing was asked of another site."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: "http://127.0.0.1:" in request.url[:22] or faults.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1100, "height": 700})
    tab.emulate_media(color_scheme="light")
    tab.goto(server.url)
    yield tab
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


def file(content, name="storm.png"):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def add(page, *files):
    page.locator("#files").set_input_files(files)
    expect(page.locator(".busy")).to_have_count(0)


def part(page, name):
    return page.locator(f"[data-part={name}]").first


def violations(page):
    return [(each["id"], each["nodes"][0]["html"]) for each in Axe().run(page).response["violations"]]


def test_everything_works_by_keyboard(page):
    page.keyboard.press("Tab")  # past the link to the API
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        expect(page.locator("#choose")).to_be_focused()  # Also lets Playwright begin to catch the dialog.
        page.keyboard.press("Enter")
    chooser.value.set_files(file(photo(7)))
    for name, text in {"ours": "Photo 7 by matched", "plain": "Photo 7 by plain", "visibility": "12%"}.items():
        expect(part(page, name)).to_have_text(text)
    expect(part(page, "confidence")).to_have_text("68%")
    expect(page.get_by_role("log")).to_contain_text("storm.png: Photo 7 by matched")
    expect(part(page, "working")).to_be_hidden()
    expect(part(page, "blank")).to_be_hidden()

    def press_on(name, key):
        for _ in range(12):
            if page.evaluate("document.activeElement.dataset.part") == name:
                return page.keyboard.press(key)
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {name}")

    press_on("split", "ArrowLeft")
    expect(part(page, "restored")).to_have_css("clip-path", "inset(0px 0px 0px 48%)")
    press_on("copy", "Enter")
    expect(part(page, "copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "Photo 7 by matched"
    page.evaluate("() => { speechSynthesis.speak = (utterance) => (window.spoken = utterance.text) }")
    page.evaluate("() => { speechSynthesis.getVoices = () => [] }")
    press_on("speak", "Enter")
    assert page.evaluate("window.spoken") == "Photo 7 by matched"
    with page.expect_download() as saved:
        press_on("saveCaption", "Enter")
    assert (saved.value.suggested_filename, saved.value.path().read_text()) == ("storm.txt", "Photo 7 by matched\n")
    with page.expect_download() as saved:
        press_on("saveRestored", "Enter")
    assert Image.open(saved.value.path()).getpixel((0, 0)) == (255 - 7, 255 - 90, 255 - 160)
    part(page, "remove").press("Enter")
    expect(page.get_by_role("article")).to_have_count(0)
    expect(page.locator("#choose")).to_be_focused()


def test_photos_can_be_dropped_pasted_and_taken(page):
    deliver = """([kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png"));
        const options = { bubbles: true, dataTransfer: data, clipboardData: data };
        document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
    }"""
    page.evaluate(deliver, ["drop", list(photo(1))])
    page.evaluate(deliver, ["paste", list(photo(2))])
    page.locator("input[capture]").set_input_files(file(photo(3, "TIFF")))  # Chromium cannot show a TIFF itself.
    expect(page.locator("[data-part=ours]")).to_have_text([f"Photo {number} by matched" for number in (3, 2, 1)])
    expect(part(page, "rainy")).to_have_js_property("naturalWidth", 48)


def test_the_slider_adds_rain_and_the_captions_follow(page):
    add(page, file(photo(7)))
    part(page, "strength").press("End")
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download rainy").click()
    red = Image.open(saved.value.path()).getpixel((0, 0))[0]
    assert red > 100
    expect(part(page, "ours")).to_have_text(f"Photo {red} by matched")
    part(page, "strength").press("Home")
    expect(part(page, "ours")).to_have_text("Photo 7 by matched")


def test_bad_blank_and_oddly_named_photos_are_accessible_at_any_width(page):
    assert violations(page) == []
    name = "<b>" + "long" * 30 + ".png"
    add(page, file(photo(MARKUP), name), file(photo(BLANK)), file(b"hello", "a.txt"), file(bytes(1_000_001), "big.png"))
    marked, blank, bad, big = page.get_by_role("article").all()
    expect(marked.get_by_role("heading", level=2)).to_have_text(name)
    expect(part(marked, "ours")).to_have_text("<img src=x onerror=alert(1)>")
    expect(blank.get_by_text("Blank frame")).to_be_visible()
    expect(bad.get_by_role("alert")).to_contain_text("not an image")
    expect(big.get_by_role("alert")).to_contain_text("limit of 1 MB")
    assert violations(page) == []
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    assert violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_progress_a_busy_server_and_a_lost_one_are_shown(page, server):
    page.route("**/caption", lambda route: route.fulfill(status=503, headers={"Retry-After": "1"}), times=1)
    with server.captioner.held():
        page.locator("#files").set_input_files(file(photo(7)))
        expect(page.get_by_role("progressbar")).to_be_visible()
        expect(part(page, "step")).to_contain_text("busy")
    expect(part(page, "ours")).to_have_text("Photo 7 by matched")

    page.route("**/health", lambda route: route.abort(), times=1)
    add(page, file(photo(8)))
    expect(part(page, "error")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Try again").click()
    expect(part(page, "ours")).to_have_text("Photo 8 by matched")


def test_the_page_asks_for_the_key_and_then_goes_on(page):
    with serving(api_key="sesame") as locked:
        page.goto(locked.url)
        add(page, file(photo(7)))
        expect(part(page, "error")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(part(page, "ours")).to_have_text("Photo 7 by matched")
        expect(page.locator(".busy")).to_have_count(0)


def test_the_reference_lists_every_route_with_nothing_from_elsewhere(page, server):
    page.get_by_role("link", name="API").click()
    paths = page.request.get(f"{server.url}/openapi.json").json()["paths"]
    assert {"/caption", "/derain", "/rain", "/health", "/metrics", "/v1/models", "/v1/chat/completions"} <= set(paths)
    for path, verbs in paths.items():
        expect(page.get_by_role("heading", name=f"{next(iter(verbs)).upper()} {path}", exact=True)).to_be_visible()
    expect(page.get_by_role("cell", name="strength", exact=True)).to_be_visible()
    assert violations(page) == []
