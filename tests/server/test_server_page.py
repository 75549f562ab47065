"""The page in headless Chromium."""

import csv
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from axe_playwright_python.sync_playwright import Axe
from conftest import until
from fake_model import BLANK, CRASH, MARKUP, NumberReader
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import STORM, WITHHELD, photo, serving
from writing import open_writer

from raincap.errors import ImageError

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
expect.set_options(timeout=30_000)

STORMY, DOUBTFUL, GUESSED, TORN = 30, 31, 32, 33
UNSURE = "raincap is unsure of this, and may be wrong."
ELSEWHERE = "raincap.test"  # The browser finds this name on loopback, but does not trust it as it does localhost.


def says(number, prompt):
    answers = {"Is it dry?": ("No.", 0.07), "Is it wet?": ("Yes.", 0.93), "Is it cold?": ("No.", 0.48)}
    if answer := (answers | {"Is the gate open?": ("I can't tell.", 0.5)}).get(prompt):
        return {"text": answer[0], "probability": answer[1]}
    return {
        STORMY: STORM,
        DOUBTFUL: {"text": '=A "cat", maybe', "confidence": 0.2},
        GUESSED: WITHHELD,
        TORN: STORM | {"tags": STORM["tags"] | {"rain": 0.55, "flood": 0.48, "night": 0.52}},
    }.get(number, {})


@pytest.fixture(scope="module")
def server():
    with serving(NumberReader(says), max_body=1_000_000, allowed_hosts=(ELSEWHERE,)) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    switches = [f"--host-resolver-rules=MAP {ELSEWHERE} 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=switches) as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce").new_page()


@pytest.fixture
def phone(browser, server):
    with browser.new_context(viewport={"width": 375, "height": 553}, is_mobile=True, has_touch=True) as context:
        page = context.new_page()
        page.goto(server.url)
        yield page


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


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def open_extras(page):
    page.locator("summary").first.click()
    expect(part(page, "plain")).not_to_be_empty()


def ask(page, question):
    page.get_by_label("Question about").first.fill(question)
    page.get_by_label("Question about").first.press("Enter")


def errors(page):
    return page.locator("[data-part=error]:not(:empty)")


def saved_by(page, name):
    with page.expect_download() as saved:
        press(page, name)
    return saved.value


def violations(page):
    return [(each["id"], each["nodes"][0]["html"]) for each in Axe().run(page).response["violations"]]


def test_everything_works_by_keyboard(page):
    page.keyboard.press("Tab")  # past the link to the API
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        expect(page.locator("#choose")).to_be_focused()  # Also lets Playwright begin to catch the dialog.
        page.keyboard.press("Enter")
    chooser.value.set_files(file(photo(7)))
    expect(part(page, "name")).to_be_focused()
    expect(part(page, "visibility")).to_contain_text("12%")
    expect(page.locator(".busy")).to_have_count(0)

    def press_on(name, key):
        for _ in range(12):
            if page.evaluate("document.activeElement.dataset.part ?? document.activeElement.localName") == name:
                return page.keyboard.press(key)
            page.keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {name}")

    press_on("copy", "Enter")
    expect(part(page, "copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "Photo 7 by matched"
    with page.expect_download() as saved:
        press_on("saveCaption", "Enter")
    assert (saved.value.suggested_filename, saved.value.path().read_text()) == ("storm.txt", "Photo 7 by matched\n")
    press_on("summary", "Enter")
    expect(part(page, "plain")).to_have_text("Photo 7 by plain")
    press_on("split", "ArrowLeft")
    expect(part(page, "restored")).to_have_css("clip-path", "inset(0px 0px 0px 48%)")
    with page.expect_download() as saved:
        press_on("saveRestored", "Enter")
    assert Image.open(saved.value.path()).getpixel((0, 0)) == (255 - 7, 255 - 90, 255 - 160)
    press_on("remove", "Enter")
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
    expect(part(page, "photo")).to_have_js_property("naturalWidth", 48)


def test_the_caption_and_its_trust_come_first_and_the_extras_only_when_asked_for(page):
    routes = []
    page.route("**/*", lambda route: (routes.append(route.request.url.rpartition("/")[2]), route.continue_()))
    add(page, file(photo(DOUBTFUL, "JPEG")))
    caption, trust = '=A "cat", maybe', f"{UNSURE} Confidence: 20%."
    assert page.get_by_role("article").inner_text().replace("\n\n", "\n").split("\n")[:4] == [
        "storm.png",
        caption,
        trust,
        "Read aloud",
    ]
    expect(page.get_by_role("log").locator("p")).to_have_text(["Captioning storm.png.", f"{caption} {trust}"])
    assert set(routes) - {"icon.svg"} == {"health", "caption"}


def test_added_rain_gets_its_own_caption_and_row_and_the_photo_s_stay(page):
    add(page, file(photo(7)))
    open_extras(page)
    part(page, "strength").press("End")
    red = Image.open(saved_by(page, "Download rainy").path()).getpixel((0, 0))[0]
    assert red > 100
    expect(page.locator(".ours")).to_contain_text(["Photo 7 by matched", f"Photo {red} by matched"])
    rows = map(json.loads, saved_by(page, "Download JSON Lines").path().read_text().splitlines())
    assert [(row["path"], row["caption"]) for row in rows] == [
        ("storm.png", "Photo 7 by matched"),
        ("storm.rain100.png", f"Photo {red} by matched"),
    ]
    part(page, "strength").press("Home")
    expect(part(page, "withRain")).to_be_hidden()
    expect(part(page, "plain")).to_have_text("Photo 7 by plain")


def test_bad_blank_and_oddly_named_photos_are_accessible_at_any_width(page):
    assert violations(page) == []
    name = "<b>" + "long" * 30 + ".png"
    add(page, file(photo(GUESSED)), file(photo(STORMY)), file(photo(DOUBTFUL)))
    open_extras(page)
    ask(page, "<i>Who?")
    expect(page.locator(".answers li")).to_contain_text("<i>Who? A car")
    add(page, file(photo(MARKUP), name), file(photo(BLANK)), file(b"hello", "a.txt"), file(bytes(1_000_001), "big.png"))
    marked, blank, bad, big, *_ = page.get_by_role("article").all()
    expect(marked.get_by_role("heading", level=2)).to_have_text(name)
    expect(part(marked, "ours")).to_have_text("<img src=x onerror=alert(1)>")
    expect(blank.get_by_text("Blank frame")).to_be_visible()
    expect(bad.get_by_role("alert")).to_contain_text("not an image")
    expect(big.get_by_role("alert")).to_contain_text("limit of 1 MB")
    for retry in ("Try again", "Retry all"):  # It would fail the same way.
        expect(page.get_by_role("button", name=retry)).to_have_count(0)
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


def test_the_page_asks_for_the_key_and_again_when_it_changes(page):
    port = 0
    for number, key in ((7, "sesame"), (8, "barley")):
        with serving(api_key=key, port=port) as locked:
            if not port:
                page.goto(locked.url)
            port = locked.port
            add(page, file(photo(number)))
            expect(part(page, "error")).to_contain_text("API key")
            expect(part(page, "retry")).to_be_hidden()
            page.get_by_label("API key").fill("wrong")
            page.keyboard.press("Enter")
            expect(page.locator("#notice")).to_contain_text("did not accept")
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(part(page, "ours")).to_have_text(f"Photo {number} by matched")
            expect(page.locator(".busy")).to_have_count(0)
            expect(page.get_by_label("API key")).to_be_hidden()


def test_the_reference_lists_every_route_with_nothing_from_elsewhere(page, server):
    page.get_by_role("link", name="API").click()
    paths = page.request.get(f"{server.url}/openapi.json").json()["paths"]
    assert {"/caption", "/derain", "/rain", "/health", "/metrics", "/v1/models", "/v1/responses"} <= set(paths)
    for path, verbs in paths.items():
        expect(page.get_by_role("heading", name=f"{next(iter(verbs)).upper()} {path}", exact=True)).to_be_visible()
    expect(page.get_by_role("cell", name="strength", exact=True)).to_be_visible()
    assert violations(page) == []


def test_the_weather_and_the_tags_are_unsure_near_even_odds(page):
    add(page, file(photo(STORMY)), file(photo(TORN)), file(photo(7)))
    stormy, torn, unread = page.get_by_role("article").all()
    expect(part(stormy, "weather")).to_have_text("rain (94%)")
    expect(stormy.get_by_role("listitem")).to_have_text(["flood (88%)", "not night", "no person", "vehicle (97%)"])
    expect(stormy.get_by_text("unsure")).to_have_count(0)
    expect(part(torn, "weather")).to_have_text("unsure, perhaps rain (55%)")
    expect(torn.get_by_role("listitem")).to_contain_text(["flood: unsure (48%)", "night: unsure (52%)"])
    expect(part(unread, "reading")).to_be_hidden()


@pytest.mark.parametrize("size", [(48, 32), (3000, 1000), (600, 1400)])
def test_objects_are_boxed_and_listed_and_a_guess_is_marked(page, size):
    add(page, file(photo(GUESSED, size=size)))
    expect(part(page, "objects").get_by_role("listitem")).to_have_text(
        ["car on the right (97%)", "person on the left (80%)"]
    )
    expect(part(page, "photo")).not_to_have_js_property("naturalWidth", 0)
    for width in (1100, 320):
        page.set_viewport_size({"width": width, "height": 700})
        x, y, across, down = part(page, "photo").bounding_box().values()
        assert across / down == pytest.approx(size[0] / size[1], rel=0.01)
        for box, found in zip(page.locator(".box").all(), WITHHELD["objects"], strict=True):
            left, top, wide, high = box.bounding_box().values()
            drawn = [(left - x) / across, (top - y) / down, (left + wide - x) / across, (top + high - y) / down]
            assert drawn == pytest.approx(found["box"], abs=0.01)
    expect(part(page, "visibility")).to_have_text("cannot be told")
    expect(part(page, "guess")).to_have_text("Only a guess, which may well be wrong: A horse pulls a cart.")
    expect(page.get_by_text("horse")).to_have_count(1)
    assert "horse" not in saved_by(page, "Download caption").path().read_text()


def test_each_answer_names_its_question_and_none_is_dropped(page, server):
    add(page, file(photo(DOUBTFUL)))
    answers = {
        "Is it wet?": "Yes. The chance of yes is 93%.",
        "Is it dry?": "No. The chance of yes is 7%.",
        "Is it cold?": "Unsure. The chance of yes is 48%.",
        "Is the gate open?": "I can't tell.",
        "What is it?": f'=A "cat", maybe {UNSURE}',
    }
    with server.captioner.held():
        for question in answers:
            ask(page, question)
        expect(page.locator(".busy")).to_have_count(len(answers))
    expect(page.locator("[data-part=asked]")).to_have_text(list(answers))
    expect(page.locator("[data-part=answer]")).to_have_text(list(answers.values()))
    expect(page.get_by_role("log")).to_contain_text("Is it dry? No.")


def test_try_again_answers_the_question_that_failed_and_no_old_error_stays(page):
    add(page, file(photo(7)))
    page.route("**/caption?prompt=*", lambda route: route.abort(), times=2)
    for count, question in enumerate(("Is it wet?", "Is it dry?"), 1):
        ask(page, question)
        expect(errors(page)).to_have_count(count)
    page.get_by_label("Question about").fill("Is it cold?")
    press(page, "Try again")
    page.evaluate(
        "document.body.dispatchEvent(new ClipboardEvent('paste', { bubbles: true, clipboardData: new DataTransfer() }))"
    )
    expect(page.locator("#notice")).not_to_be_empty()
    ask(page, "Is it dry?")
    expect(page.locator(".answers li")).to_contain_text(["Is it wet? Yes.", "Is it dry? No."])
    expect(page.locator(".answers li")).to_have_count(2)
    expect(errors(page)).to_have_count(0)
    expect(page.locator("#notice")).to_be_empty()


def test_a_card_left_half_done_can_be_finished_after_a_question(page):
    page.route("**/rain?*", lambda route: route.abort(), times=1)
    add(page, file(photo(7)))
    expect(errors(page)).to_contain_text("cannot be reached")
    ask(page, "Is it wet?")
    expect(part(page, "answer")).to_contain_text("Yes.")
    press(page, "Try again")
    expect(part(page, "photo")).to_be_visible()
    expect(errors(page)).to_have_count(0)


def test_a_broken_photo_shows_only_its_error(page):
    add(page, file(photo(7, "JPEG", size=(900, 900))[:5000]))
    expect(page.get_by_role("article")).to_have_text(
        re.compile(r"^storm.png\s+Cannot read[^\n]*cut off\s+Remove$"), use_inner_text=True
    )


def test_a_doubt_goes_along_when_a_caption_is_copied_or_saved(page):
    add(page, file(photo(DOUBTFUL)))
    press(page, "Copy caption")
    expect(part(page, "copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f'=A "cat", maybe {UNSURE}'
    for name in ("caption", "CSV", "JSON Lines"):
        assert "may be wrong" in saved_by(page, f"Download {name}").path().read_text()


def test_all_results_are_copied_and_saved_as_the_command_writes_them(page, server):
    numbers = {"storm ☔.png": STORMY, "-a,b.png": DOUBTFUL, "found.png": GUESSED}
    add(page, *(file(photo(number), name) for name, number in numbers.items()), file(b"", "empty.png"))
    expect(page.locator("#summary")).to_have_text("3 of 4 captioned, 1 with an error")

    def written(format):
        writer = open_writer(format, io.StringIO(), [Path(name) for name in numbers])
        for name, number in numbers.items():
            writer.write(Path(name), server.captioner.ask(photo(number), [None], method="matched")[0])
        writer.write(Path("empty.png"), ImageError("Cannot read this file: the file is empty"))
        return writer.stream.getvalue().splitlines()

    def cells(lines):
        """In the command's columns."""
        columns, rows = written("csv")[0].split(","), csv.DictReader(lines)
        assert [name for name in rows.fieldnames if name in columns] == columns
        return [
            [json.loads(row[name]) if re.match(r"[\d[]", row[name]) else row[name] for name in columns] for row in rows
        ]

    press(page, "Copy all")
    expect(page.locator("#copy-all")).to_have_text("Copied")
    sure, doubtful, found = written("text")
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == [sure, f"{doubtful} {UNSURE}", found]
    table, lines = (saved_by(page, f"Download {kind}") for kind in ("CSV", "JSON Lines"))
    assert re.fullmatch(r"raincap-\d{4}(-\d\d){5}\.csv", table.suggested_filename)
    assert cells(table.path().read_text("utf-8").splitlines()) == cells(written("csv"))
    rows, expected = (
        map(json.loads, each) for each in (lines.path().read_text("utf-8").splitlines(), written("jsonl"))
    )
    assert [row | {"doubt": None} for row in rows] == [row | {"doubt": None} for row in expected]


def test_results_outlive_a_lost_server_and_retry_all_goes_on(page):
    with serving() as first:
        page.goto(first.url)
        add(page, file(photo(7)))
        open_extras(page)
    part(page, "strength").press("End")
    expect(errors(page)).to_contain_text("cannot be reached")
    for name, text in {"ours": "Photo 7 by matched", "plain": "Photo 7 by plain", "strengthText": "none"}.items():
        expect(part(page, name)).to_have_text(text)
    expect(part(page, "strength")).to_have_value("0")
    expect(part(page, "restored")).to_be_visible()
    add(page, file(photo(8)))
    with serving(port=first.port):
        press(page, "Retry all")
        expect(page.get_by_role("button", name="Download rainy")).to_be_visible()
        expect(page.locator(".busy")).to_have_count(0)
    expect(page.locator("#summary")).to_have_text("2 of 2 captioned")
    expect(page.get_by_label("Add rain").last).to_have_value("100")


def test_results_are_not_lost_to_the_link_or_a_reload(page):
    add(page, file(photo(7)))
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="API").click()
    expect(opened.value).to_have_title("raincap API")
    opened.value.close()
    with page.expect_event("dialog") as warning:
        page.evaluate("setTimeout(() => location.reload())")
    assert warning.value.type == "beforeunload"
    warning.value.dismiss()
    expect(part(page, "ours")).to_have_text("Photo 7 by matched")


def test_a_dropped_folder_gives_its_photos_and_a_renamed_file_its_cause(page, tmp_path):
    def drop(folder):
        session, data = (
            page.context.new_cdp_session(page),
            {"items": [], "files": [str(folder)], "dragOperationsMask": 1},
        )
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 120, "data": data})

    names = ["trip/10.png", "trip/9.png", "trip/day/a.png", "trip/.hidden.png", "trip/@eaDir/x.png", "trip/notes/a.txt"]
    names += [f"trip/notes/{number}.txt" for number in range(120)] + [f"many/{number}.png" for number in range(201)]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(photo(7))
    for folder, why in (("trip/notes", "no photos"), ("many", "more than 200")):
        drop(tmp_path / folder)
        expect(page.locator("#notice")).to_contain_text(why)
    drop(tmp_path / "trip")
    expect(page.get_by_role("heading", level=2)).to_have_text(["trip/9.png", "trip/10.png", "trip/day/a.png"])
    expect(page.locator("#summary")).to_have_text("3 of 3 captioned")

    add(page, tmp_path / "many/0.png")
    (tmp_path / "many/0.png").rename(tmp_path / "renamed.png")
    ask(page, "Is it wet?")
    expect(errors(page)).to_contain_text("renamed")
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)


def test_a_blank_frame_is_not_restored_or_rained_on(page):
    add(page, file(photo(BLANK)))
    expect(part(page, "trust")).to_contain_text("Blank frame")
    expect(part(page, "extras")).to_be_hidden()


def test_each_download_has_its_own_name(page):
    add(page, file(photo(6), "image.png"))
    open_extras(page)
    names = [saved_by(page, "Download restored").suggested_filename]
    part(page, "strength").press("End")
    names += [saved_by(page, f"Download {kind}").suggested_filename for kind in ("rainy", "restored")]
    add(page, file(photo(7), "image.png"))
    open_extras(page)
    names.append(saved_by(page, "Download restored").suggested_filename)
    assert names == ["image.restored.png", "image.rain100.png", "image.rain100.restored.png", "image-2.restored.png"]


def test_turned_photos_are_upright_in_every_format(page):
    exif = Image.Exif()
    exif[0x0112] = 6
    for format in ("WEBP", "PNG", "JPEG"):
        content = io.BytesIO()
        Image.new("RGB", (48, 32), "orchid").save(content, format, exif=exif)
        add(page, file(content.getvalue(), f"turned.{format}"))
        open_extras(page)
        for name in ("photo", "before", "restored"):
            expect(part(page, name)).to_have_js_property("naturalHeight", 48)


def test_a_server_that_never_answers_can_be_cancelled_or_times_out(phone, server):
    phone.clock.install()
    with server.captioner.held():
        phone.locator("#files").set_input_files(file(photo(7)))
        while not server.captioner.working.is_set():
            phone.wait_for_timeout(20)
        press(phone, "Cancel")
        expect(part(phone, "error")).to_have_text("Cancelled.")
        until(lambda: server.service.unanswered == 0)
        with phone.expect_request("**/caption"):
            press(phone, "Try again")
        phone.clock.fast_forward(181_000)
        expect(part(phone, "error")).to_contain_text("did not answer within 180 seconds")
    press(phone, "Try again")
    expect(part(phone, "ours")).to_have_text("Photo 7 by matched")


def test_a_full_queue_is_waited_out(page):
    with serving(queue=2) as small, ThreadPoolExecutor() as pool, httpx.Client(trust_env=False, timeout=60) as http:
        page.goto(small.url)
        with small.captioner.held():
            others = [pool.submit(http.post, f"{small.url}/caption", content=photo(1)) for _ in range(2)]
            until(lambda: small.service.unanswered == 2)
            page.locator("#files").set_input_files(file(photo(7, "JPEG")))
            expect(part(page, "step")).to_contain_text("busy")
        expect(page.locator(".busy")).to_have_count(0)
        expect(page.locator("#summary")).to_have_text("1 of 1 captioned")
        assert all(each.result().is_success for each in others)


def test_on_a_phone_the_camera_and_the_sliders_work_by_touch_and_a_scroll_moves_neither(phone):
    session = phone.context.new_cdp_session(phone)

    def swipe(name, across, down):
        part(phone, name).evaluate("slider => slider.scrollIntoView({ block: 'center' })")
        box, top = part(phone, name).bounding_box(), phone.evaluate("scrollY")
        x, y = box["x"] + 0.8 * box["width"], box["y"] + box["height"] / 2
        for step in range(5):
            finger = {"x": x + across * step / 4, "y": y + down * step / 4}
            session.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": [finger]}
            )
        phone.wait_for_timeout(150)  # A finger that rests before it lifts starts no fling.
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return top - phone.evaluate("scrollY")

    with phone.expect_file_chooser() as chooser:
        phone.get_by_role("button", name="Take a photo").tap()
    assert chooser.value.element.get_attribute("capture") == "environment"
    chooser.value.set_files(file(photo(7)))
    expect(part(phone, "photo")).to_be_visible()
    open_extras(phone)
    for name, value in (("strength", "0"), ("split", "50")):
        assert swipe(name, 0, 120) > 0
        expect(part(phone, name)).to_have_value(value)
    expect(part(phone, "strengthText")).to_have_text("none")
    swipe("strength", -60, 0)
    expect(part(phone, "saveRainy")).to_be_visible()


def test_on_a_phone_errors_are_in_view_and_a_title_breaks_between_words(phone, server):
    paste = "new ClipboardEvent('paste', { bubbles: true, clipboardData: new DataTransfer() })"
    phone.evaluate(f"document.body.dispatchEvent({paste})")
    expect(phone.get_by_text("That was not a file")).to_be_in_viewport(ratio=1)
    with server.captioner.held():
        phone.locator("#files").set_input_files(
            file(photo(7), "Driveway_northwestern_thunderstorm_20240101_afternoon.png")
        )
        expect(part(phone, "step")).to_be_visible()
        lines = """title => [...title.childNodes].filter((node) => node.data).map((node) => {
            const range = new Range();
            range.selectNode(node);
            return range.getClientRects().length;
        })"""
        assert part(phone, "name").evaluate(lines) == [1] * 6
    expect(phone.locator(".busy")).to_have_count(0)
    open_extras(phone)
    phone.route("**/rain?*", lambda route: route.abort(), times=1)
    part(phone, "strength").press("End")
    expect(errors(phone)).to_contain_text("cannot be reached")
    expect(errors(phone)).to_be_in_viewport(ratio=1)

    add(phone, *(file(photo(number)) for number in range(1, 6)), file(photo(CRASH), "last.png"))
    expect(phone.get_by_text("Its log has the cause").filter(visible=True).first).to_be_in_viewport()


def test_on_a_phone_the_progress_and_then_the_result_are_in_view(phone, server):
    for _ in range(2):  # The second photo comes while the page is scrolled to the end of the first.
        with server.captioner.held():
            phone.locator("#files").set_input_files(file(photo(STORMY, size=(600, 800))))
            expect(part(phone, "step")).to_be_in_viewport(ratio=1)
        expect(phone.locator(".busy")).to_have_count(0)
        for name in ("ours", "trust", "speak"):
            expect(part(phone, name)).to_be_in_viewport(ratio=1)
        with server.captioner.held():
            ask(phone, "Who is there?")
            expect(phone.get_by_text("Asking…").first).to_be_in_viewport(ratio=1)
        expect(part(phone, "answer")).not_to_be_empty()
        expect(part(phone, "answer")).to_be_in_viewport(ratio=1)
    open_extras(phone)
    expect(part(phone, "restored")).to_be_in_viewport(ratio=0.4)


def test_read_aloud_reaches_the_voice_on_the_device_and_not_the_online_one(browser, server, tmp_path):
    """An extension gives the browser its voices, so the page speaks through the real speech API."""
    voices = [{"voice_name": "online", "lang": "en-US", "remote": True}, {"voice_name": "German", "lang": "de-DE"}]
    voices += [{"voice_name": "device", "lang": "en-GB", "event_types": ["end"]}]
    manifest = {"manifest_version": 3, "name": "voices", "version": "1", "permissions": ["ttsEngine"]}
    manifest |= {"tts_engine": {"voices": voices}, "background": {"service_worker": "voices.js"}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "voices.js").write_text("""
        self.heard = new Promise((resolve) => chrome.ttsEngine.onSpeak.addListener((text, { voiceName }, tell) => {
            resolve([text, voiceName]);
            tell({ type: "end" });
        }));
        chrome.ttsEngine.onStop.addListener(() => {});""")
    options = {"args": [f"--load-extension={tmp_path}"], "ignore_default_args": ["--disable-extensions"]}
    with browser.browser_type.launch_persistent_context("", executable_path=CHROMIUM, **options) as context:
        (engine,) = context.service_workers or [context.wait_for_event("serviceworker")]
        page = context.new_page()
        page.goto(server.url)
        add(page, file(photo(DOUBTFUL)))
        until(lambda: page.evaluate("speechSynthesis.getVoices().length"))
        press(page, "Read aloud")
        heard = engine.evaluate("Promise.race([heard, new Promise((resolve) => setTimeout(resolve, 30_000))])")
    assert heard == [f'=A "cat", maybe {UNSURE} Confidence: 20%.', "device"]


def test_with_only_an_online_voice_read_aloud_says_so_until_it_is_dismissed(phone):
    add(phone, file(photo(7)))
    phone.evaluate("() => { speechSynthesis.getVoices = () => [{ lang: 'en-US', localService: false }] }")
    press(phone, "Read aloud")
    expect(phone.get_by_text("no English voice")).to_be_in_viewport(ratio=1)
    press(phone, "Dismiss")
    expect(phone.get_by_text("no English voice")).to_have_count(0)


@pytest.mark.parametrize(
    ("button", "expected"),
    [("Copy caption", "Photo 41 by matched"), ("Copy all", "a.png\tPhoto 41 by matched\nb.png\tPhoto 42 by matched")],
)
def test_copy_works_over_plain_http_as_from_another_machine(tab, server, button, expected):
    tab.goto(f"http://{ELSEWHERE}:{server.port}")
    assert tab.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
    add(tab, file(photo(41), "a.png"), file(photo(42), "b.png"))
    press(tab, button)
    expect(tab.get_by_role("button", name="Copied")).to_be_focused()
    tab.goto(server.url)
    assert tab.evaluate("navigator.clipboard.readText()") == expected
