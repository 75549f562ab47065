"""The official client against the real server."""

import base64
import json
from functools import partial
from itertools import islice

import httpx
import openai
import pytest
from conftest import until
from fake_model import CRASH
from serving import client_of, image, photo, serving, text, user

TOOL = {"type": "function", "function": {"name": "open_gate"}}


@pytest.fixture(scope="module")
def server():
    with serving(api_key="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def test_every_listed_model_answers_by_its_method(client):
    methods = {"raincap": "matched", "raincap-plain": "plain", "raincap-matched": "matched"}
    assert [model.id for model in client.models.list()] == list(methods)
    assert client.models.retrieve("raincap-plain").id == "raincap-plain"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4o")
    for model, method in (methods | {"gpt-4o": "matched"}).items():
        answer = client.chat.completions.create(model=model, messages=[user(image(photo(5)))], temperature=0.7)
        openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (f"Photo 5 by {method}", "stop")


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user(text(" "), image(photo(5)))], ""),
        ([{"role": "system", "content": "Be brief."}, user(image(photo(5)))], ""),
        ([user(text("Is it wet? ☔"), image(photo(5)))], " asked Is it wet? ☔"),
        ([user(text("Read this:"), image(photo(5)))], " asked Read this:"),
        ([user(text("Describe the hat. Be brief."), image(photo(5)))], " asked Describe the hat. Be brief."),
        ([{"role": "user", "content": "Who?"}, user(image(photo(5)))], " asked Who?"),
        (
            [user(image(photo(5)), text("Who?")), {"role": "assistant", "content": "I"}, user(text("Why?"))],
            " asked Why?",
        ),
        ([user(image(photo(4)), text("Who?")), {"role": "assistant", "content": "I"}, user(image(photo(5)))], ""),
        ([user(image("data:image/png;base64," + base64.encodebytes(photo(5)).decode().rstrip("=\n")))], ""),
    ],
)
def test_whole_and_streamed_answers_are_about_the_latest_image_and_text(client, messages, expected):
    whole = client.chat.completions.create(model="raincap", messages=messages)
    with client.chat.completions.stream(model="raincap", messages=messages) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        message = answer.choices[0].message
        assert (message.role, message.content) == ("assistant", f"Photo 5 by matched{expected}")


def test_a_stream_stops_at_max_tokens_and_ends_with_usage(client):
    options = {"max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="raincap", messages=[user(image(photo(5)))], **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Photo 5"
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.choices == [] and last.usage is not None


def streamed(client, number, question, **options):
    messages = [user(image(photo(number)), text(question))]
    return client.chat.completions.create(model="raincap", messages=messages, stream=True, **options)


def contents(chunks):
    return [chunk.choices[0].delta.content or "" for chunk in chunks]


@pytest.mark.parametrize("question", ["Who is there?", "Describe this image in detail."])
def test_chunks_arrive_before_the_answer_is_whole(client, server, question):
    with server.captioner.held():
        chunks = streamed(client, 5, question, timeout=10)
        assert contents(islice(chunks, 3)) == ["", "Pho", "to 5 by"]
    *rest, last = chunks
    assert (contents(rest), last.choices[0].finish_reason) == ([f" matched asked {question}"], "stop")
    assert last.caption == f"Photo 5 by matched asked {question}"


@pytest.mark.parametrize("limit", range(1, 8))
def test_max_tokens_cuts_an_answer_that_comes_in_pieces(client, limit):
    chunks, words = (
        list(streamed(client, 5, "Who?", max_tokens=limit)),
        ["Photo", "5", "by", "matched", "asked", "Who?"],
    )
    assert "".join(contents(chunks)) == " ".join(words[:limit])
    assert chunks[-1].choices[0].finish_reason == ("length" if limit < len(words) else "stop")


@pytest.mark.parametrize("question", ["", "Describe this image.", "Is it wet?"])
def test_an_answer_that_cannot_come_in_pieces_still_shares_a_batch(client, server, question):
    server.captioner.batches.clear()
    list(streamed(client, 6, question))
    assert server.captioner.batches == [[6]]


def test_a_failure_part_way_reaches_the_client_and_its_cause_only_the_log(client, caplog):
    chunks = streamed(client, CRASH, "Who?")
    assert contents(islice(chunks, 2)) == ["", "Pho"]
    with pytest.raises(openai.APIError, match="Its log has the cause"):
        list(chunks)
    assert "secret detail" in caplog.text


def test_a_client_that_hangs_up_part_way_frees_its_place(client, server, caplog):
    with server.captioner.held():
        with streamed(client, 5, "Who?") as chunks:
            next(chunks)
        held = partial(server.service.metrics.registry.get_sample_value, "raincap_requests_held")
        until(lambda: held() == server.service.unanswered == 0)
    assert "".join(contents(streamed(client, 6, "Who?"))) == "Photo 6 by matched asked Who?"
    assert not caplog.text


def test_the_model_may_be_missing_and_broken_json_is_explained(server):
    with httpx.Client(trust_env=False, headers={"Authorization": "Bearer sesame"}) as http:
        url = f"{server.url}/v1/chat/completions"
        answer = http.post(url, json={"messages": [user(image(photo(5)))]}).json()
        assert answer["choices"][0]["message"]["content"] == "Photo 5 by matched"
        for body in (b"{", b"[]", b"\xff", b"", b"[" * 10_000):
            response = http.post(url, content=body, headers={"Content-Type": "application/json"})
            assert response.status_code == 400 and response.json()["error"]["message"]
        as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
        response = http.post(url, content=b'{"messages": []}', headers=as_curl_sends_it)
        assert response.status_code == 400 and "Content-Type: application/json" in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parts", "options", "why"),
    [
        ([text("Hello")], {}, "no image"),
        ([image(b"hello"), image(b"there")], {}, "not an image"),
        ([image(b"hello")], {}, "not an image"),
        ([image("data:image/png;base64,@@@")], {}, "not valid base64"),
        ([image(photo(1)), text("x" * 2001)], {}, "limit"),
        ([image(photo(1)), text("Describe the video. " * 1001)], {}, "limit is 20,000"),
        ([image(photo(1))], {"tools": [TOOL]}, "calls no tools"),
        ([image(photo(1))], {"functions": [TOOL["function"]]}, "calls no tools"),
        ([image(photo(1))], {"n": 2}, "body.n"),
        ([image(photo(1))], {"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_the_client_shows_the_cause(client, parts, options, why, stream):
    with pytest.raises(openai.BadRequestError, match=why):
        client.chat.completions.create(model="raincap", messages=[user(*parts)], stream=stream, **options)


@pytest.mark.parametrize("options", [{"tools": []}, {"tools": [TOOL], "tool_choice": "none"}])
def test_tools_that_are_not_to_be_called_do_no_harm(client, options):
    assert client.chat.completions.create(model="raincap", messages=[user(image(photo(5)))], **options).caption


@pytest.mark.parametrize(("route", "key"), [("chat/completions", "messages"), ("responses", "input")])
@pytest.mark.parametrize("value", [0, {}, [], user()])
def test_json_of_very_many_values_is_refused_before_it_is_parsed(server, route, key, value):
    body = json.dumps({key: [value] * 100_000}).encode()
    headers = {"Authorization": "Bearer sesame", "Content-Type": "application/json"}
    response = httpx.post(f"{server.url}/v1/{route}", content=body[:-1], headers=headers, trust_env=False)
    assert response.status_code == 413 and "20,000 values" in response.text


def test_nothing_is_fetched_for_callers(client, server, tmp_path):
    (tmp_path / "a.png").write_bytes(photo(1))
    for url in (f"{server.url}/health", str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
        with pytest.raises(openai.BadRequestError, match="data URI"):
            client.chat.completions.create(model="raincap", messages=[user(image(url))])
    fetches = {"route": "/health", "status": "200"}
    assert server.service.metrics.registry.get_sample_value("raincap_requests_total", fetches) is None


def test_a_wrong_key_is_an_authentication_error(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
