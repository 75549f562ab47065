"""Uploads, the queue and the guards, over real sockets."""

import gc
import io
import random
import socket
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from conftest import draw_scene, until
from fake_model import CRASH, NumberReader
from fastapi import APIRouter
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from serving import STORM, WITHHELD, photo, serving

from raincap.errors import UsageError
from raincap.model.result import Caption
from raincap.outputs.rows import row_of
from raincap.server.guards import guarded_app
from raincap.server.listening import WebServer, bind
from raincap.server.options import Guards, Settings
from raincap.server.prometheus import Metrics


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def server():
    with serving(max_body=2_000_000, batch_size=4) as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def caption(http):
    return lambda server, number, **options: http.post(f"{server.url}/caption", content=photo(number), **options)


def cause(response, status=400):
    assert response.status_code == status
    return response.json()["error"]["message"]


def begin_upload(server, length, body=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(b"POST /caption HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (length, body))
    return connection


def reading(server, name):
    return server.service.metrics.registry.get_sample_value(name)


def test_a_photo_comes_as_the_body_or_in_a_form(server, http, caption):
    expected = {"method": "matched", "visibility": 0.123, "confidence": 0.678, "blank": False}
    expected |= {"caption": "Photo 7 by matched", "scene": "Photo 7 by matched", "weather": None, "tags": {}}
    expected |= {"probability": None, "objects": [], "guess": None, "count": None, "doubt": None}
    assert caption(server, 7).json() == expected
    assert caption(server, 7, headers={"Content-Type": "application/x-www-form-urlencoded"}).json() == expected
    for field in ("file", "image"):
        assert http.post(f"{server.url}/caption", files={field: photo(7)}).json() == expected


def test_the_answer_has_the_weather_the_tags_the_probability_and_any_doubt(caption):
    with serving(NumberReader(lambda *_: STORM | {"probability": 0.06789, "confidence": 0.2})) as server:
        answer = caption(server, 7).json()
    assert [answer[name] for name in ("caption", "scene", "weather", "tags")] == list(STORM.values())
    assert answer["probability"] == 0.068 and "may be wrong" in answer["doubt"]


def test_the_answer_has_every_field_of_a_result(caption):
    with serving(NumberReader(lambda *_: WITHHELD | {"count": 2})) as server:
        answer = caption(server, 7).json()
    assert set(answer) == {*row_of(Caption("", "")), "doubt"}
    assert [answer[name] for name in ("caption", "guess", "objects", "visibility", "count")] == [*WITHHELD.values(), 2]


def test_options_come_in_the_query_or_the_form(server, http, caption):
    options = {"method": "plain", "prompt": "Wet?", "detail": "true"}
    in_form = http.post(f"{server.url}/caption", files={"file": photo(7)}, data=options)
    for response in (in_form, caption(server, 7, params=options)):
        assert response.json()["caption"] == "Photo 7 by plain asked Wet? in detail"


@pytest.mark.parametrize("route", ["caption", "derain", "rain"])
@pytest.mark.parametrize(
    ("content", "why"), [(b"", "empty"), (b"hello", "not an image"), (photo(1, size=(500, 500))[:200], "cut off")]
)
def test_a_bad_image_is_named_with_its_cause(server, http, route, content, why):
    message = cause(http.post(f"{server.url}/{route}", files={"file": ("storm.png", content)}))
    assert message.startswith("storm.png: ") and why in message and "truncated" not in message


@pytest.mark.parametrize(
    ("route", "options", "why"),
    [
        ("caption?method=magic", {}, "plain, matched"),
        ("caption?metod=plain", {}, "metod"),
        ("caption?prompt=" + "x" * 2001, {}, "limit is 2,000"),
        ("caption", {"data": {"detail": "perhaps"}}, "detail"),
        ("caption", {"files": [("file", photo(1)), ("file", photo(2))]}, "2 files"),
        ("caption", {"files": None, "content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, "boundary"),
        ("rain?strength=nan", {}, "strength"),
        ("rain?seed=-1", {}, "seed"),
    ],
    ids=range(8),
)
def test_wrong_options_are_explained(server, http, route, options, why):
    assert why in cause(http.post(f"{server.url}/{route}", **{"files": {"file": photo(1)}} | options))


def test_damaged_forms_never_fail_the_server(server, http):
    request = http.build_request("POST", server.url, files={"file": photo(3)}, data={"method": "plain"})
    form, headers, rng = request.read(), {"Content-Type": request.headers["Content-Type"]}, random.Random(0)
    for _ in range(60):
        start = rng.randrange(len(form))
        damaged = form[:start] + rng.randbytes(rng.randrange(3)) + form[start + rng.choice([1, 9, 999]) :]
        assert http.post(f"{server.url}/caption", content=damaged, headers=headers).status_code in (200, 400)


def test_bad_uploads_do_not_stay_in_memory(server, http):
    junk = bytes(1_000_000)
    gc.disable()
    tracemalloc.start()
    try:
        statuses = {http.post(f"{server.url}/caption", content=junk).status_code for _ in range(15)}
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert statuses == {400} and kept < 5 * len(junk)


def test_rain_thickens_with_its_strength_from_none(server, http):
    scene, file = draw_scene(1)[0], io.BytesIO()
    scene.save(file, "PNG")

    def rained(content, strength):
        response = http.post(f"{server.url}/rain", params={"strength": strength}, content=content)
        return np.asarray(Image.open(io.BytesIO(response.content)), float)

    errors = [np.abs(rained(file.getvalue(), strength) - np.asarray(scene)).mean() for strength in (0, 0.2, 0.6, 1)]
    assert 0 == errors[0] < errors[1] < errors[2] < errors[3]
    assert rained(photo(1, size=(3200, 40)), 0.5).shape == (20, 1600, 3)


def test_without_opencv_a_photo_is_still_shown_and_rain_says_what_to_install(server, http, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert http.post(f"{server.url}/rain?strength=0", content=photo(1)).content.startswith(b"\x89PNG")
    assert "[rain]" in cause(http.post(f"{server.url}/rain", content=photo(1)), 501)


def test_an_oversized_body_is_refused_before_it_is_sent(server, http):
    with begin_upload(server, 2_000_001) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    chunked = (bytes(500_000) for _ in range(5))
    assert "limit of 2 MB" in cause(http.post(f"{server.url}/caption", content=chunked), 413)


def test_like_requests_share_a_batch_and_each_gets_its_own_answer(server, caption, pool):
    methods = {number: "plain" if number % 4 == 0 else "matched" for number in range(1, 10)}
    answers = {}
    with server.captioner.held():
        for number, method in methods.items():
            answers[number] = pool.submit(caption, server, number, params={"method": method})
            until(lambda: server.captioner.working.is_set() and server.service.worker.waiting == len(answers) - 1)
    for number, method in methods.items():
        assert answers[number].result().json()["caption"] == f"Photo {number} by {method}"
    assert server.captioner.batches == [[1], [2, 3, 5, 6], [4, 8], [7, 9]]


def test_long_prompts_take_smaller_batches(server, caption, pool):
    with server.captioner.held():
        pool.submit(caption, server, 1)
        until(server.captioner.working.is_set)
        answers = [pool.submit(caption, server, 2, params={"prompt": "雨" * 300}) for _ in range(4)]
        until(lambda: server.service.worker.waiting == 4)
    assert all(each.result().is_success for each in answers)
    assert server.captioner.batches == [[1], [2, 2], [2, 2]]


def test_a_photo_that_breaks_the_model_costs_only_itself(server, caption, pool):
    with server.captioner.held():
        pool.submit(caption, server, 1)
        until(server.captioner.working.is_set)
        bad, good = (pool.submit(caption, server, number) for number in (CRASH, 2))
        until(lambda: server.service.worker.waiting == 2)
    assert "secret" not in cause(bad.result(), 500)
    assert good.result().json()["caption"] == "Photo 2 by matched"


def test_a_client_that_hangs_up_costs_no_work(server, http, caption, pool):
    with server.captioner.held():
        first = pool.submit(caption, server, 1)
        until(server.captioner.working.is_set)
        assert "not an image" in cause(http.post(f"{server.url}/caption", content=b"answered without a turn"))
        with begin_upload(server, len(photo(2)), photo(2)):
            until(lambda: server.service.worker.waiting == 1)
        until(lambda: server.service.worker.waiting == 0)
    assert first.result().is_success and caption(server, 3).is_success
    assert server.captioner.batches == [[1], [3]]


def test_overload_is_refused_and_accepted_requests_outlive_a_shutdown(http, caption, pool):
    with serving(queue=2, batch_size=1) as server:
        assert len(server.captioner.batches) == 1, "it warms the model before it is ready"
        with server.captioner.held():
            accepted = [pool.submit(caption, server, number) for number in (1, 2)]
            until(lambda: server.captioner.working.is_set() and server.service.worker.waiting == 1)
            refused = caption(server, 3)
            assert "busy" in cause(refused, 503) and int(refused.headers["Retry-After"]) >= 1
            assert http.get(f"{server.url}/health").json()["status"] == "ok"
            server.should_exit = True
            until(lambda: server.listener.fileno() == -1)
        assert [each.result().json()["caption"] for each in accepted] == ["Photo 1 by matched", "Photo 2 by matched"]
    assert not server.thread.is_alive()


def test_a_stalled_upload_gives_up_its_place():
    with serving(upload_seconds=0.05) as server, begin_upload(server, 100, b"x") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")
        until(lambda: reading(server, "raincap_requests_held") == 0)


def test_stalled_clients_do_not_hold_up_a_shutdown_but_accepted_work_does(caption, pool):
    noise = io.BytesIO()  # Its PNG is more than the sockets' buffers hold.
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1600, 1600, 3), np.uint8)).save(noise, "BMP")
    with serving(stop_seconds=0.1) as server, socket.socket() as deaf, begin_upload(server, 100, b"x") as stalled:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(b"POST /derain HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % noise.tell())
        deaf.sendall(noise.getvalue())
        assert deaf.recv(12) == b"HTTP/1.1 200"
        with server.captioner.held():
            accepted = pool.submit(caption, server, 1)
            until(server.captioner.working.is_set)
            server.should_exit = True
            server.thread.join(0.6)
            assert server.thread.is_alive()
        assert accepted.result().json()["caption"] == "Photo 1 by matched"
        server.thread.join(30)
        assert not server.thread.is_alive() and stalled.recv(99) == b""


def test_metrics_count_by_route_and_status(http, caption):
    with serving(restorer=False) as server:
        caption(server, 1), caption(server, 2), http.get(f"{server.url}/made-up")
        assert "no restorer" in cause(http.post(f"{server.url}/derain", content=photo(1)))
        families = text_string_to_metric_families(http.get(f"{server.url}/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == "raincap_requests_total"]
    counts = {(sample.labels["route"], sample.labels["status"]): sample.value for sample in samples}
    assert counts == {("/caption", "200"): 2, ("other", "404"): 1, ("/derain", "400"): 1}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "other.test", "Origin": "http://other.test", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Origin": "https://other.test"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_other_sites_pages_are_kept_out(server, caption, headers, status):
    response = caption(server, 1, headers=headers)
    assert response.status_code == status and "Access-Control-Allow-Origin" not in response.headers


def test_key_cors_and_extra_names(http, caption):
    origin, key = "https://app.test", {"Authorization": "Bearer sesame"}
    with serving(api_key="sesame", cors=(origin,), allowed_hosts=("Photos.test",)) as server:
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer s\xe9same"}):
            assert "API key" in cause(caption(server, 1, headers=wrong), 401)
        routes = ("", "docs", "health", "static/page.js", "metrics", "v1/models")
        assert [http.get(f"{server.url}/{route}").status_code for route in routes] == [200] * 4 + [401] * 2
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        answers = [
            http.options(f"{server.url}/caption", headers={"Origin": origin, **asking}),
            caption(server, 1, headers={"Origin": origin, "Host": "photos.test", **key}),
            caption(server, 1, headers={"Origin": origin}),
        ]
        assert [each.status_code for each in answers] == [200, 200, 401]
        assert {each.headers["Access-Control-Allow-Origin"] for each in answers} == {origin}
        assert caption(server, 1, headers={"Origin": "https://other.test", **key}).status_code == 403


def test_other_routes_get_the_same_guards_with_no_model(http):
    router, guards = APIRouter(), Guards(api_key="sesame")
    router.get("/frame")(lambda: "private")
    with bind(guards, 0) as listener, ThreadPoolExecutor() as pool:
        server = WebServer(guarded_app([router], guards, Metrics()), guards, listener)
        pool.submit(server.run)
        try:
            assert server.ready.wait(60)
            key = {"Authorization": "Bearer sesame"}
            answers = [http.get(f"{server.url}/frame", headers=each) for each in (key, {}, key | {"Host": "a.test"})]
        finally:
            server.should_exit = True
    assert [each.status_code for each in answers] == [200, 401, 403]


@pytest.mark.parametrize("wrong", [{"api_key": ""}, {"cors": ("https://a.test/",)}, {"allowed_hosts": ("a.test:80",)}])
def test_settings_that_could_never_match_are_refused(wrong):
    with pytest.raises(UsageError):
        Settings(**wrong)
