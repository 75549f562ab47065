"""/v1/responses through the official client, and against the types that it is generated with."""

from itertools import islice

import openai
import pydantic
import pytest
from fake_model import BLANK, CRASH, NumberReader
from openai.types.responses import Response, ResponseStreamEvent
from serving import STORM, client_of, data_uri, photo, serving

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Flood(pydantic.BaseModel):
    flooded: bool


@pytest.fixture(scope="module")
def server():
    def says(number, prompt):
        return {"probability": 0.9} if prompt and prompt.startswith("Is ") else STORM if number == 9 else {}

    with serving(NumberReader(says), api_key="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def responses(server):
    with client_of(server) as client:
        yield client.responses


def asking(number, *words):
    parts = [{"type": "input_text", "text": each} for each in words]
    image = {"type": "input_image", "image_url": data_uri(photo(number)), "detail": "auto"}
    return {"model": "raincap", "input": [{"role": "user", "content": [*parts, image]}]}


def both(responses, **request):
    """The response as it comes whole, and at the end of a stream whose pieces add up to it."""
    whole, events = responses.create(**request), list(responses.create(**request, stream=True))
    Response.model_validate(whole.to_dict())
    assert [EVENT.validate_python(each.to_dict()).sequence_number for each in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    (part,) = events[-1].response.output[0].content
    deltas = [each.delta for each in events if each.type == f"response.{part.type}.delta"]
    assert "".join(deltas) == (part.refusal if part.type == "refusal" else part.text)
    return whole, events[-1].response


def test_a_photo_gets_its_caption_and_its_fields(responses):
    for response in both(responses, **asking(9), instructions="Be brief.", temperature=0):
        assert (response.output_text, response.weather, response.tags) == (STORM["text"], "rain", STORM["tags"])


def test_a_conversation_goes_on_from_an_earlier_output(responses):
    request = asking(5, "Who?") | {"model": "raincap-plain"}
    first = responses.create(**request)
    assert (first.model, first.output_text) == ("raincap-plain", "Photo 5 by plain asked Who?")
    request["input"] += [*first.output, {"role": "user", "content": "Why?"}]
    for response in both(responses, **request):
        assert response.output_text == "Photo 5 by plain asked Why?"


def test_text_arrives_before_the_answer_is_whole(responses, server):
    with server.captioner.held(), responses.stream(**asking(5, "Who?"), timeout=10) as stream:
        deltas = (each.snapshot for each in stream if each.type == "response.output_text.delta")
        assert list(islice(deltas, 2)) == ["Pho", "Photo 5 by"]
        server.captioner.open.set()
        assert stream.get_final_response().output_text == "Photo 5 by matched asked Who?"


def test_an_answer_that_is_cut_short_is_incomplete(responses):
    for response in both(responses, **asking(5, "Who?"), max_output_tokens=2):
        assert (response.output_text, response.incomplete_details.reason) == ("Photo 5", "max_output_tokens")


def test_a_schema_is_filled_or_refused(responses):
    assert responses.parse(**asking(9), text_format=Flood).output_parsed == Flood(flooded=True)
    with responses.stream(**asking(9), text_format=Flood) as stream:
        assert stream.get_final_response().output_parsed == Flood(flooded=True)
    wanted = {"format": {"type": "json_schema", "name": "flood", "schema": Flood.model_json_schema()}}
    for response in both(responses, **asking(BLANK), text=wanted):
        assert "cannot tell 'flooded'" in response.output[0].content[0].refusal


def test_a_failure_part_way_is_raised(responses):
    with pytest.raises(openai.APIError, match="Its log has the cause"):
        list(responses.create(**asking(CRASH, "Who?"), stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"input": "What is this?"}, "no image"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]}, "keeps no files"),
        ({"tools": [{"type": "web_search"}]}, "calls no tools"),
        ({"previous_response_id": "resp_1"}, "keeps nothing"),
        ({"background": True}, "keeps nothing"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
    ],
)
def test_the_client_shows_the_cause(responses, changes, why, stream):
    with pytest.raises(openai.BadRequestError, match=why):
        responses.create(**asking(5) | changes, stream=stream)
