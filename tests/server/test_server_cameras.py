"""Requests in the shapes that Frigate and LLM Vision send, and JSON schemas, through the official client."""

import enum
import io
import json
import random
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from PIL import Image, ImageDraw
from serving import BLANK, STORM, FakeCaptioner, photo, serving
from test_server_openai import image, text, user

from raincap.errors import UsageError
from raincap.model.prompts import tag_asked_for
from raincap.model.sentences import Request
from raincap.server import events
from raincap.server.structured import Form

EMPTY, CAR, WALKER, STORMY = 10, 11, 12, 13
SCENES = {
    EMPTY: ("A wet driveway lies beside a hedge.", 0.5),
    CAR: ("A hedge stands beside a wet driveway.", 0.4),
    WALKER: ("A man walks up a wet driveway.", 0.7),
}
INTENT = "Analyze the sequence of images containing the person. Focus on the likely intent or behavior of the person."


def says(number, prompt):
    """Rain, a flood and a truck are in every frame, and a person only in WALKER."""
    if number == BLANK:
        return {"text": "Nothing can be made out."}
    tags = STORM["tags"] | {"person": 0.9 if number == WALKER else 0.1}
    if prompt and prompt.startswith("Is "):
        chance = next((chance for word, chance in (tags | {"truck": 0.8}).items() if word in prompt), 0.05)
        return {"text": "Yes." if chance >= 0.5 else "No.", "probability": chance, "confidence": 0.99 - chance / 9}
    if prompt or number not in SCENES:
        return {"text": f"You asked: {prompt}"} if prompt else STORM
    scene, confidence = SCENES[number]
    return STORM | {"text": f"{scene[:-1]} in the rain.", "scene": scene, "confidence": confidence, "tags": tags}


def frame(number, figure=None, seed=0):
    """A fixed camera's noisy view, with a figure at that distance from the left."""
    ground = Image.fromarray(np.random.default_rng(0).integers(70, 150, (6, 8, 3), np.uint8)).resize((192, 128))
    if figure is not None:
        ImageDraw.Draw(ground).rectangle((figure, 60, figure + 10, 90), "black" if number == WALKER else "silver")
    pixels = np.clip(np.asarray(ground) + np.random.default_rng(seed).normal(0, 5, (128, 192, 3)), 0, 255)
    pixels[0, 0] = number
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG", compress_level=0)
    return file.getvalue()


EVENT = [frame(WALKER, 90) if place == 5 else frame(EMPTY, seed=place) for place in range(8)]


def client_of(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def server():
    with serving(FakeCaptioner(says)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def chat(client, server):
    server.captioner.asked.clear()
    return lambda *messages, **options: client.chat.completions.create(model="raincap", messages=messages, **options)


def said(answer):
    return answer.choices[0].message.content


def shaped(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


def test_the_fields_of_the_result_come_with_whole_and_streamed_answers(chat):
    *_, last = chat(user(image(frame(STORMY))), stream=True)
    for answer in (chat(user(image(frame(STORMY)))), last):
        assert [answer.caption, answer.scene, answer.weather, answer.tags] == list(STORM.values())
    answer = chat(user(image(frame(STORMY)), text("Is there a flood?")))
    assert (said(answer), answer.probability) == ("Yes.", 0.88)


def test_frigate_hears_what_is_seen_in_the_frames_that_differ(client, chat, server):
    assert all(model.max_model_len > 0 for model in client.models.list().data)
    answer = chat(user(text(INTENT), *map(image, EVENT)), timeout=120)
    assert said(answer) == "A wet driveway lies beside a hedge. A man walks up a wet driveway in the rain."
    assert answer.tags["person"] == 0.9 and answer.weather == "rain"
    assert server.captioner.asked == [(WALKER, [None]), (EMPTY, [None])]
    assert said(chat(user(text(INTENT), image(EVENT[5])))) == "A man walks up a wet driveway in the rain."


def test_the_same_sight_in_other_words_is_said_once(chat, server):
    answer = chat(user(image(frame(EMPTY)), image(frame(CAR, 20))))
    assert said(answer) == "A wet driveway lies beside a hedge in the rain." and len(server.captioner.asked) == 2


def test_a_question_is_yes_if_any_frame_shows_it(chat):
    answer = chat(user(text("Is there a person?"), *map(image, EVENT)))
    assert (said(answer), answer.probability) == ("Yes.", 0.9)
    assert said(chat(user(text("Is there a person?"), *map(image, EVENT[:5])))) == "No."


def test_a_damaged_or_blank_frame_costs_only_itself(chat):
    answer = chat(user(text(INTENT), image(EVENT[0][:300]), image(photo(BLANK)), image(EVENT[5])))
    assert said(answer) == "A man walks up a wet driveway in the rain."
    assert chat(user(image(photo(BLANK)), image(photo(BLANK)))).blank
    assert chat(user(image(b"hello"), image(photo(BLANK)))).blank


def test_out_of_time_it_answers_from_the_best_frame():
    with serving(FakeCaptioner(says), frames_seconds=0) as server, client_of(server) as client:
        answer = client.chat.completions.create(model="raincap", messages=[user(*map(image, EVENT))])
    assert said(answer) == "A man walks up a wet driveway in the rain." and len(server.captioner.asked) == 1


def test_the_frame_with_a_figure_is_chosen_first_wherever_it_is():
    rng = random.Random(0)
    for _ in range(8):
        event = [rng.choice(EVENT[:5]) for _ in range(rng.randint(3, events.MOST_COMPARED))]
        assert len(events.choose(event)) == 1
        event[place := rng.randrange(len(event))] = frame(WALKER, rng.randrange(180))
        chosen = events.choose(event)
        assert chosen[0] == place and len(chosen) == 2
    assert len(events.choose([frame(WALKER, 3 * step) for step in range(40)])) == 3


def test_what_cannot_be_seen_is_not_guessed(chat):
    answer = said(chat(user(text("Is this person a threat?"), image(EVENT[5]))))
    assert (
        answer == "raincap cannot judge that from a picture. It sees this: A man walks up a wet driveway in the rain."
    )
    review = "Your task is to analyze the images. " * 99 + "Reply with a flat JSON object with potential_threat_level."
    with pytest.raises(openai.BadRequestError, match=r"'threat'.*cannot judge"):
        chat(user(text(review), *map(image, EVENT)))


@pytest.mark.parametrize("label", ["Image {}:", "Front door frame {}:"])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("What colour is the coat?", "You asked: What colour is the coat?"),
        ("The attached images are frames from a video. Is there a person?", "Yes."),
        (
            "The attached images are frames from a live camera feed. Summarize what's happening in the camera feed.",
            "A wet driveway lies beside a hedge. A man walks up a wet driveway in the rain.",
        ),
        (
            "Your job is to extract data from images. You can only respond with one of: ['on', 'off']. "
            "Answer the following question with the options provided: Is there a dog?",
            "No.",
        ),
    ],
)
def test_llm_vision_gets_an_answer_to_its_message_alone(chat, label, message, expected):
    system = {"role": "system", "content": "Give a concise event summary. Do not guess at intent."}
    memory = user(text("These images are for reference."), text("Anna:"), image(frame(CAR, 20)))
    pairs = [part for place, each in enumerate(EVENT[3:6], 1) for part in (text(label.format(place)), image(each))]
    assert said(chat(system, memory, user(*pairs, text(message)), max_completion_tokens=3000, top_p=0.9)) == expected


@pytest.mark.parametrize(
    ("caption", "title"),
    [
        ("A man walks a dog down a wet street in the rain.", "Man walks a dog"),
        ("Two cars drive down a flooded street in heavy rain. A man waits.", "Two cars drive"),
        ("A truck in the snow.", "Truck in the snow"),
        ("The big old red truck carries a load.", "Big old red truck carries"),
    ],
)
def test_llm_vision_checks_the_connection_and_gets_a_title(chat, caption, title):
    assert "photo" in said(chat(user(text("Hi"))))
    rule = "Generate a clear event title (<6 words). Use format: <Object> seen at <location>."
    assert said(chat(user(text(rule)), user(text(f"{rule}Create a title for this text: {caption}")))) == title


class Kind(enum.Enum):
    BUS = "bus"
    TRUCK = "truck"


class Sighting(pydantic.BaseModel):
    title: str
    description: str = pydantic.Field(max_length=40)
    person_detected: bool
    dog: bool
    wet: bool = pydantic.Field(description="Is the road under a flood?")
    dark: bool = pydantic.Field(description="True if it is night, else false")
    weather: Literal["clear", "snow", "rain"]
    animal: Literal["cat", "fox", "none"]
    pet: Literal["cat", "dog"] | None
    kind: Kind
    coat: str = pydantic.Field(description="What colour is the coat?")
    confidence: float


def test_a_schema_is_filled_from_one_look_at_each_frame(client, server):
    server.captioner.asked.clear()
    messages = [user(text("Fill this in."), *map(image, EVENT))]
    answer = client.chat.completions.parse(model="raincap", messages=messages, response_format=Sighting, max_tokens=3)
    assert answer.choices[0].message.parsed.model_dump(mode="json") == {
        "title": "Wet driveway lies beside a hedge",
        "description": "A wet driveway lies beside a hedge. A",
        "person_detected": True,
        "dog": False,
        "wet": True,
        "dark": False,
        "weather": "rain",
        "animal": "none",
        "pet": None,
        "kind": "truck",
        "coat": "You asked: What colour is the coat?",
        "confidence": 0.7,
    }
    assert [number for number, _ in server.captioner.asked] == [WALKER, EMPTY]


@pytest.mark.parametrize(
    ("name", "field", "why"),
    [
        ("potential_threat_level", {"type": "integer"}, "'threat'"),
        ("isSuspicious", {"type": "boolean"}, "'suspicious'"),
        ("verdict", {"enum": ["normal", "dangerous"]}, "'dangerous'"),
        ("level", {"type": "string", "description": "What is the intent?"}, "'intent'"),
        ("people", {"type": "integer"}, "is a number"),
        ("confidence", {"type": "number", "maximum": 100}, "from 0 to 1"),
        ("plate", {"type": "string"}, "needs a question"),
        ("no_person", {"type": "boolean"}, "needs a yes-or-no question"),
        ("summary", {"type": "string", "pattern": "^x"}, "'pattern'"),
        ("summary", {"type": "string", "minLength": 200}, "'minLength'"),
        ("objects", {"type": "array", "items": {"type": "string"}}, "flat"),
        ("colour", {"enum": list(map(str, range(33)))}, "limit is 32"),
        ("odd", {"type": 3}, "not valid"),
    ],
)
def test_a_field_that_would_be_a_guess_is_refused_before_any_work(chat, server, name, field, why):
    with pytest.raises(openai.BadRequestError, match=why):
        chat(user(image(EVENT[5])), response_format=shaped(**{"person": {"type": "boolean"}, name: field}))
    assert server.captioner.asked == []


def test_a_picture_that_gives_no_value_gets_a_refusal_or_null(client, chat):
    for picture, field in ((photo(BLANK), {"type": "boolean"}), (EVENT[5], {"enum": ["snow", "fog"]})):
        request = {"model": "raincap", "messages": [user(image(picture))], "response_format": shaped(it=field)}
        with client.chat.completions.stream(**request) as stream:
            answers = [stream.get_final_completion(), client.chat.completions.create(**request)]
        assert all(said(each) is None and "cannot tell 'it'" in each.choices[0].message.refusal for each in answers)
    answer = chat(user(image(photo(BLANK))), response_format=shaped(person={"type": ["boolean", "null"]}))
    assert json.loads(said(answer)) == {"person": None}


def test_any_schema_is_refused_or_kept_to():
    rng, filled = random.Random(0), 0
    keywords = {
        "type": ["string", "boolean", "number", "integer", "array", ["string", "null"], ["string", "boolean"]],
        "enum": [["rain", "none"], ["truck", None], [1, 2], [True], [None]],
        "description": ["Is there a flood?", "whether it rains", "Some words"],
        "maxLength": [1, 12],
        "minLength": [1, 99],
        "minimum": [0, 0.9],
        "const": ["x"],
        "anyOf": [[{"type": "boolean"}, {"type": "null"}], [{"type": "string"}, {"type": "number"}]],
    }
    for _ in range(1500):
        field = {key: rng.choice(keywords[key]) for key in rng.sample(list(keywords), rng.randint(1, 3))}
        schema = shaped(**{rng.choice(["title", "weather", "confidence", "truck"]): field})["json_schema"]["schema"]
        try:
            form = Form(schema)
        except UsageError:
            continue
        results = FakeCaptioner(says).ask(EVENT[5], form.prompts, method="matched")
        jsonschema.validate(form.fill(dict(zip(form.prompts, results, strict=True))), schema)
        filled += 1
    assert filled > 50


def test_the_captioner_takes_each_made_up_question_for_yes_or_no_and_knows_the_tags():
    form = Form(Sighting.model_json_schema())
    assert [each for each in form.prompts if not Request(each).is_yes_or_no] == [None, "What colour is the coat?"]
    names = {"person_detected": "person", "isRaining": "rain", "flooded": "flood", "has_vehicle": "vehicle"}
    for name, tag in names.items():
        _, prompt = Form({"properties": {name: {"type": "boolean"}}}).prompts
        assert tag_asked_for(Request(prompt).question) == tag
