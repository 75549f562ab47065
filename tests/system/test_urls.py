import random
import string
import uuid
from pathlib import PurePosixPath, PureWindowsPath

import pytest

from raincap.errors import UsageError
from raincap.system.urls import check_receiver, check_url, login, only_host, public_name, without_secrets

FORMS = [
    "rtsp://me:{}@cam/live",
    "me:X{}@cam/live",
    "http://cam/a.cgi?usr=me&pwd={}",
    "rtsp://cam/user=me_password={}_channel=1",
]


@pytest.mark.parametrize("form", FORMS)
def test_no_part_of_any_password_is_shown(form):
    rng = random.Random(0)
    for _ in range(1000):
        address = form.format("".join(rng.choices([*"XYZ@:/?#%&= []\t'\\é", "key="], k=6)))
        assert not set("XYZ") & set(public_name(address)), address
        if "@" in form or ": " not in address:  # In a message, that is where a query ends.
            for given in (address, PurePosixPath(address), PureWindowsPath(address)):
                assert not set("XYZ") & set(without_secrets(f"cannot read {given}: no such file")), given


@pytest.mark.parametrize(
    "text, shown",
    [
        ("https://me:my word@cam/a.jpg: no such file", "https://***@cam/a.jpg: no such file"),
        ("raincap: http:/cam/a.jpg?pwd=my word: not fetched", "raincap: http:/cam/a.jpg?***: not fetched"),
        ("rtsps://192.0.2.1:7441/TOKEN?enableSrtp", "rtsps://192.0.2.1:7441/***?***"),
        ("rtsp://nvr:7447/abc", "rtsp://nvr:7447/***"),
        ("https://cam/token/abc/live.m3u8", "https://cam/token/***"),
        ("https://cam/5nPr7RCmueGTKMP7/mjpeg/gate", "https://cam/***/mjpeg/gate"),
        ("rtsp://admin:my", "rtsp://admin:***"),
    ],
)
def test_what_is_no_secret_stays_readable(text, shown):
    assert without_secrets(text) == shown == without_secrets(shown)


@pytest.mark.parametrize(
    "text",
    [
        "photos/logo@2x.png: no such file",
        r"C:\photos\who?@home.jpg",
        "photos/5nPr7RCmueGTKMP7.jpg: write to me@example.org",
        "rtsp://[2001:db8::1]:554/h264Preview_01_main",
        "rtsp://cam:554/Streaming/Channels/101",
        "rtsp://cam/cam/realmonitor",
        "http://cam/axis-cgi/mjpg/video.cgi",
        "http://cam:8888/front_door_camera/index.m3u8",
    ],
)
def test_ordinary_paths_and_addresses_stay_whole(text):
    assert without_secrets(text) == text


def test_random_tokens_in_a_path_are_hidden():
    rng = random.Random(0)
    for _ in range(500):
        tokens = [str(uuid.UUID(int=rng.getrandbits(128))), "".join(rng.choices(string.hexdigits, k=16))]
        tokens += ["".join(rng.choices(string.ascii_letters + string.digits + "-_", k=22))]
        assert {public_name(f"rtsp://cam/live/{token}") for token in tokens} == {"rtsp://cam/live/***"}


@pytest.mark.parametrize("password", ["my word", "a@b:c", "[x]", "a\tb", "℀é", "100%"])
def test_a_password_needs_no_escapes_but_for_the_three_that_end_a_host(password):
    url = check_url(f"RTSP://me:{password}@cam:554/live", ("rtsp",), "gate")
    assert (login(url), only_host(url)) == (("me", password), "rtsp://cam:554")


@pytest.mark.parametrize("mark", "/?#")
def test_half_a_password_is_not_taken_for_a_receiver_s_port(mark):
    with pytest.raises(UsageError, match="%2F"):
        check_receiver(f"http://me:123{mark}45@hub/hook", ("http",), "webhook")
