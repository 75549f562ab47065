"""`raincap watch --serve`, over HTTP and in headless Chromium."""

import os
import re
import shutil
import socket
import time
import tomllib
from contextlib import closing, contextmanager
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from clips import BLUE, GREEN, RED, YELLOW, jpeg
from conftest import until
from fake_model import frame
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from watchers import process, report, upload

from raincap.cameras.history import History

CHROMIUM = shutil.which("chromium")
expect.set_options(timeout=30_000)

KEY, TOKYO = "sesame", ZoneInfo("Asia/Tokyo")
MARKUP = "<img src=x onerror=alert(1)>"
CONFIG = """# My cameras
history = "seen.db"

[cameras.gate]
source = "gate"  # It uploads.
when = ["flood", { if = "Is it green?", name = "green" }]
zones = { lawn = [0, 0, 0.5, 0.5] }

[cameras.gate.states.door]
examples = "door"
in = "lawn"

[cameras.road]
source = "road"
"""
NIGHT = datetime.fromtimestamp(time.time() - 3 * 86_400, TOKYO).replace(hour=0, minute=0, second=0, microsecond=0)


@contextmanager
def started(*arguments, **options):
    with process(*arguments, "--serve", "--port", 0, "--every", 0.05, **options) as running:
        url = next(found[1] for line in running.stderr if (found := re.search(r"ready at (\S+)", line)))
        with httpx.Client(base_url=url, trust_env=False, headers={"Authorization": f"Bearer {KEY}"}) as client:
            yield SimpleNamespace(url=url, client=client, process=running)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The real command, with a night three days ago in its history, and a third camera that refuses connections."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "cameras.toml").write_text(CONFIG)
    for name, colour in {"gate": BLUE, "road": GREEN, "door/shut": BLUE, "door/open": YELLOW}.items():
        (folder / name).mkdir(parents=True)
        upload(folder / name, "1.jpg", colour)
    midnight = NIGHT.timestamp()
    with closing(History(folder / "seen.db", {"gate": "gate"}, 30)) as history:
        for each in (
            report(midnight + 4200, weather="rain"),
            report(midnight + 5000, visit="person", ended=True, caption="A courier with a parcel."),
            report(midnight + 6000, visit="person", ended=True, caption=MARKUP),
            report(midnight + 9000, "road", visit="vehicle", ended=True),
            report(midnight + 16200, weather="none"),
        ):
            history.add(each)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        source = f"http://admin:hunter2@{address}/snap.jpg"
        with started(source, "--config", folder / "cameras.toml", "--api-key", KEY) as site:
            site.folder, site.address = folder, address
            until(lambda: all(each["time"] or each["offline"] for each in site.client.get("/cameras").json()))
            yield site


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"]) as browser,
    ):
        yield browser


@contextmanager
def opened(browser, site, key=KEY, **device):
    """It also checks that no script failed and that nothing was asked of another site."""
    with browser.new_context(timezone_id="Asia/Tokyo", **device) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: site.url in request.url or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        page.goto(site.url)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        yield page
        assert faults == []


def violations(page):
    return [(each["id"], each["nodes"][0]["html"]) for each in Axe().run(page).response["violations"]]


def saved_zones(site):
    return tomllib.loads((site.folder / "cameras.toml").read_text())["cameras"]["gate"]["zones"]


def test_the_timeline_is_searched_and_told_in_the_browser_s_time(browser, site):
    with opened(browser, site) as page:
        expect(page.locator("#digest")).to_contain_text(re.compile(r"^Since .*camera 3 has been offline since"))
        gate = page.locator(".camera").first
        expect(gate.locator(".rules li")).to_have_text([re.compile("flood.*yes 90%"), re.compile("green.*10%")])
        expect(gate.locator(".marks")).to_have_text("lawn")
        expect(page.locator(".camera").last).to_contain_text("Offline since")
        page.get_by_label("From").fill(f"{NIGHT:%Y-%m-%d}T00:00")
        page.get_by_label("To", exact=True).fill(f"{NIGHT:%Y-%m-%d}T06:00")
        expect(page.locator(".entry h4")).to_have_text(["Vehicle", "Person", "Person", "Rain"])
        expect(page.locator(".entry time").last).to_have_text("01:10 to 04:30")
        expect(page.locator("#digest")).to_contain_text("2 people at the gate, 1 vehicle on the road; rain from 01:10")
        expect(page.locator(".entry").nth(1)).to_contain_text(MARKUP)
        page.locator(".entry img").last.scroll_into_view_if_needed()
        expect(page.locator(".entry img").last).to_have_js_property("naturalWidth", 480)
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert violations(page) == []
        page.get_by_label("Words").fill("parcels")
        expect(page.locator(".entry")).to_have_count(1)
        page.get_by_role("combobox").select_option("road")
        expect(page.locator("#found")).to_have_text("Nothing matches.")
        page.get_by_role("button", name="Clear").click()
        expect(page.locator(".entry.offline")).to_have_count(1)


def test_a_zone_is_drawn_by_keyboard_and_removed(browser, site):
    with opened(browser, site) as page:
        expect(page.locator("#digest")).to_be_focused()
        page.keyboard.press("Tab")
        for key in "Enter Enter ArrowDown ArrowDown Space Enter Backspace ArrowLeft Shift+ArrowLeft Enter Tab".split():  # noqa: SIM905
            page.keyboard.press(key)
        page.keyboard.type("path\n")
        expect(page.locator("#zone-done")).to_have_text("“path” is in use, and cameras.toml is saved.")
        assert saved_zones(site) == {"lawn": [0, 0, 0.5, 0.5], "path": [[0.5, 0.5], [0.5, 0.6], [0.44, 0.6]]}
        assert violations(page) == []
        page.get_by_role("button", name="Remove path").press("Enter")
        expect(page.locator("#zone-list li")).to_have_count(1)
        page.keyboard.press("Escape")
        expect(page.get_by_role("button", name="Draw a zone").first).to_be_focused()
    assert list(saved_zones(site)) == ["lawn"]
    assert "# My cameras" in (text := (site.folder / "cameras.toml").read_text()) and "# It uploads." in text


@pytest.mark.parametrize("touch", [True, False])
def test_a_zone_is_drawn_by_touch_and_by_mouse(browser, site, touch):
    phone = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
    with opened(browser, site, **phone if touch else {}) as page:
        page.get_by_role("button", name="Draw a zone").first.click()
        assert page.evaluate("document.documentElement.scrollWidth <= visualViewport.width")
        expect(page.locator("#canvas img")).not_to_have_js_property("naturalWidth", 0)
        left, top, width, height = page.locator("#canvas").bounding_box().values()
        corners = [[0.2, 0.3], [0.8, 0.3], [0.8, 0.99], [0.2, 0.99]]
        points = [(left + across * width, top + down * height) for across, down in corners]
        if touch:
            for point in points:
                page.touchscreen.tap(*point)
        else:
            page.mouse.move(*points[0])
            page.mouse.down()
            page.mouse.move(*points[2], steps=3)
            page.mouse.up()
        page.get_by_label("Name").fill("drive")
        page.get_by_role("button", name="Save zone").click()
        expect(page.locator("#zone-done")).to_contain_text("is saved")
        expect(page.locator(".camera .marks").first).to_contain_text("drive")
    assert np.allclose(saved_zones(site)["drive"], corners, atol=0.015) and saved_zones(site)["drive"][2][1] == 1
    assert site.client.post("/cameras/0/zones", json={"name": "drive"}).json() == {"saved": "cameras.toml"}


def test_the_frame_that_was_shown_becomes_the_example(browser, site):
    with opened(browser, site) as page:
        page.get_by_role("button", name="Mark as an example of “door”").click()
        expect(page.locator("#labels button")).to_have_text(["open", "shut"])
        shown = site.client.get("/cameras/0/frame").content
        upload(site.folder / "gate", "2.jpg", RED)
        until(lambda: site.client.get("/cameras/0/frame").content != shown)
        page.get_by_label("Something else").fill("../out")
        page.keyboard.press("Enter")
        expect(page.locator("#label-error")).to_contain_text("letters, digits")
        assert violations(page) == []
        page.get_by_role("button", name="shut").click()
        expect(page.locator(".camera").first).to_contain_text("Kept as an example of “door”: shut.")
    upload(site.folder / "gate", "3.jpg", BLUE)
    (example,) = (site.folder / "door" / "shut").glob("*-*.jpg")
    assert np.argmax(Image.open(example).getpixel((64, 48))) == 2 and not (site.folder / "out").exists()


def test_a_new_zone_and_new_examples_take_effect(browser, tmp_path):
    def see(minutes_ago, picture):
        second = time.time() - 60 * minutes_ago
        Image.fromarray(picture).save(part := tmp_path / "gate/.part", "PNG")
        os.utime(part, (second, second))
        part.replace(tmp_path / f"gate/{minutes_ago}.png")
        until(lambda: abs((site.client.get("/cameras").json()[0]["time"] or 0) - second) < 1)

    (tmp_path / "gate").mkdir()
    config = tmp_path / "cameras.toml"
    config.write_text('[cameras.gate]\nsource = "gate"\nwhen = "person"\nstates.lamp = { examples = "lamp" }\n')
    with started("--config", config, model="Spotter") as site, opened(browser, site, None) as page:
        drive = {"name": "drive", "corners": [[0.5, 0.5], [1, 0.5], [1, 1], [0.5, 1]]}
        assert site.client.post("/cameras/0/zones", json=drive).json() == {"saved": "cameras.toml"}
        for minutes_ago, label, light in ((50, "off", 0.3), (40, "on", 1)):
            see(minutes_ago, frame(light=light))
            shown = site.client.get("/cameras/0/frame").content
            site.client.post(f"/cameras/0/examples?state=lamp&label={label}", content=shown).raise_for_status()
        see(30, frame(("animal", 0.2, 0.8)))
        see(0, frame(("person", 0.75, 0.8)))
        expect(page.locator("#digest")).to_contain_text(": 1 person in the drive.")
        expect(page.locator(".entry h4")).to_have_text(["Person in the drive"])
        expect(page.locator(".states")).to_contain_text(re.compile(r"lamp: on.*1 off, 1 on"))
        expect(page.locator(".rules")).to_contain_text("yes 90%")
        box, picture = (page.locator(each).last.bounding_box() for each in (".box:has-text('person')", ".camera img"))
        assert (box["x"] + box["width"] / 2 - picture["x"]) / picture["width"] == pytest.approx(0.75, abs=0.02)


def test_the_key_is_asked_for_and_can_be_remembered(browser, site):
    with opened(browser, site, "wrong") as page:
        expect(page.locator("#notice")).to_contain_text("did not accept")
        assert violations(page) == []
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Remember").check()
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#digest")).to_be_visible()
        page.reload()
        expect(page.locator("#digest")).to_be_visible()


def test_nothing_is_told_without_the_key_and_no_address_with_it(site):
    for route in ("/cameras", "/timeline", "/cameras/0/frame", "/thumbnails/1"):
        assert site.client.get(route, headers={"Authorization": ""}).status_code == 401
        answer = site.client.get(route).raise_for_status().text
        assert not any(secret in answer for secret in ("hunter2", "admin", site.address, str(site.folder)))


def test_bad_requests_change_nothing(site):
    before, post = (site.folder / "cameras.toml").read_bytes(), site.client.post
    for corners in ([], [[0, 0], [1, 1]], [[0, 0], [2, 0], [0, 1]], [[0, 0], [0.5, 0.5], [1, 1]], "x"):
        assert post("/cameras/0/zones", json={"name": "bad", "corners": corners}).status_code == 400
    assert post("/cameras/0/zones", json={"name": "a\nb"}).status_code == 400
    assert "so it stays" in post("/cameras/0/zones", json={"name": "lawn"}).text
    assert post("/cameras/9/zones", json={"name": "lawn"}).status_code == 404
    assert post("/cameras/0/examples?state=door&label=open", content=b"no photo").status_code == 400
    assert post("/cameras/0/examples?state=roof&label=open", content=jpeg(RED)).status_code == 404
    assert (site.folder / "cameras.toml").read_bytes() == before
    for query in ("since=nan", "since=9&until=8", "most=0"):
        assert site.client.get(f"/timeline?{query}").status_code == 400
    assert "no record" in site.client.get("/timeline?until=5&tz=../Nowhere").json()["digest"]
    assert site.client.get(f"/thumbnails/{10**30}").status_code == 404


def test_with_no_file_and_no_key(browser, tmp_path):
    upload(tmp_path / "yard", "1.jpg", BLUE)
    with started(tmp_path / "yard", "--output", tmp_path / "rows.jsonl") as site, opened(browser, site, None) as page:
        zone = {"name": "x", "corners": [[0, 0], [1, 0], [1, 1]]}
        for foreign in ({"Origin": "https://example.org"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "example.org"}):
            assert site.client.post("/cameras/0/zones", json=zone, headers=foreign).status_code == 403
            assert site.client.post("/cameras/0/examples", headers=foreign).status_code == 403
        page.get_by_role("button", name="Draw a zone").click()
        for key in ("Enter", "ArrowDown", "ArrowRight", "Enter", "Tab"):
            page.keyboard.press(key)
        page.keyboard.type("front step\n")
        expect(page.locator("#zone-done")).to_contain_text("until raincap stops")
        corners = [[0.5, 0.5], [0.55, 0.5], [0.55, 0.55], [0.5, 0.55]]
        assert tomllib.loads(page.locator("#toml").inner_text()) == {"zones": {"front step": corners}}
        assert site.client.get("/cameras").json()[0]["zones"] == {"front step": corners}
        site.process.terminate()
        assert site.process.wait(60) == 0
        expect(page.locator("#lost")).to_contain_text("out of date")


def test_a_file_that_cannot_be_written_is_left_as_it_is(site):
    (config := site.folder / "cameras.toml").chmod(0o444)
    before = config.read_bytes()
    answer = site.client.post("/cameras/1/zones", json={"name": "x", "corners": [[0, 0], [1, 0], [1, 1]]}).json()
    config.chmod(0o644)
    assert "read-only" in answer["why"] and "x" in tomllib.loads(answer["toml"])["zones"]
    assert config.read_bytes() == before


@pytest.mark.parametrize(("flags", "advice"), [("--serve --host 0.0.0.0", "needs a key"), ("--port 1", "Add --serve")])
def test_wrong_usage_starts_nothing(run, model, flags, advice):
    status, _, errors = run(f"watch in {flags}")
    assert (status, model.loads) == (2, []) and advice in errors
