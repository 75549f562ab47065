"""Requests in the shapes that Frigate and LLM Vision send, and JSON schemas, through the official client."""

import enum
import io
import json
import random
from contextlib import suppress
from itertools import product
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from fake_facts import facts_of
from fake_model import BLANK, NumberReader
from PIL import Image, ImageDraw
from serving import PERSON, STORM, WITHHELD, client_of, image, photo, serving, text, user

from raincap.errors import UsageError
from raincap.model.request import Request
from raincap.model.result import Caption
from raincap.server import events
from raincap.server.structured import Form, Unanswerable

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
    tags = STORM["tags"] | {"person": 0.9 if number == WALKER else 0.1, "animal": 0.0}
    if prompt == "Is nobody there?":
        return {"text": "No." if number == WALKER else "Yes.", "probability": 1 - tags["person"]}
    if prompt == "How many people?":
        return {"text": "One.", "count": 1, "confidence": 0.6} if number == WALKER else {"text": "None.", "count": 0}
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


@pytest.fixture(scope="module")
def server():
    with serving(NumberReader(says)) as server:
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


def test_a_person_in_one_frame_is_counted_and_is_not_nobody(chat):
    assert said(chat(user(text("Is nobody there?"), *map(image, EVENT)))) == "No."
    answer = chat(user(text("How many people?"), *map(image, EVENT)))
    assert (said(answer), answer.count) == ("One.", 1)


def test_a_damaged_or_blank_frame_costs_only_itself(chat):
    answer = chat(user(text(INTENT), image(EVENT[0][:300]), image(photo(BLANK)), image(EVENT[5])))
    assert said(answer) == "A man walks up a wet driveway in the rain."
    assert chat(user(image(photo(BLANK)), image(photo(BLANK)))).blank
    assert chat(user(image(b"hello"), image(photo(BLANK)))).blank


def test_out_of_time_it_answers_from_the_best_frame():
    with serving(NumberReader(says), frames_seconds=0) as server, client_of(server) as client:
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
        ("red_cars", {"type": "integer"}, "is a number"),
        ("dog_count", {"type": "integer"}, "is a number"),
        ("count", {"type": "integer"}, "is a number"),
        ("people", {"type": "integer", "description": "How many people wear hats?"}, "is a number"),
        ("confidence", {"type": "number", "minimum": 5}, "maximum above"),
        ("summary", {"type": "string", "$ref": "#/definitions/long"}, "lead straight"),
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
        "minimum": [0, 0.9, 1],
        "maximum": [0.95, 1.5, 100],
        "const": ["x"],
        "anyOf": [[{"type": "boolean"}, {"type": "null"}], [{"type": "string"}, {"type": "number"}]],
    }
    for _ in range(1500):
        field = {key: rng.choice(keywords[key]) for key in rng.sample(list(keywords), rng.randint(1, 3))}
        schema = shaped(**{rng.choice(["title", "weather", "confidence", "truck", "people"]): field})["json_schema"][
            "schema"
        ]
        try:
            form = Form(schema)
        except UsageError:
            continue
        results = NumberReader(says).ask(EVENT[5], form.prompts, method="matched")
        with suppress(Unanswerable):
            jsonschema.validate(form.fill(dict(zip(form.prompts, results, strict=True))), schema)
            filled += 1
    assert filled > 50


def test_the_captioner_takes_each_made_up_question_for_yes_or_no_and_knows_the_tags():
    form = Form(Sighting.model_json_schema())
    assert [each for each in form.prompts if not Request(each).is_yes_or_no] == [None, "What colour is the coat?"]
    names = {"person_detected": "person", "isRaining": "rain", "flooded": "flood", "has_vehicle": "vehicle"}
    for name, tag in names.items():
        _, prompt = Form({"properties": {name: {"type": "boolean"}}}).prompts
        assert [Request(prompt).question.claims[0].by_facts(each) for each in (facts_of(tag), facts_of())] == [
            0.9,
            0.01,
        ]


def filled(field, name="it", caption=None, answer=lambda prompt: {}):
    """The value of a schema's one field, or "refused"."""
    form = Form({"properties": {name: field}})
    answers = {prompt: Caption("", "matched", **answer(prompt)) for prompt in form.prompts[1:]}
    try:
        return form.fill(answers | {None: caption or Caption("", "matched", 0.25, 0.678)})[name]
    except Unanswerable:
        return "refused"


def test_llm_vision_s_example_schema_is_filled(chat):
    wanted = shaped(
        title={"type": "string", "description": "Event title"},
        description={"type": "string", "description": "Event description"},
        confidence={"type": "number", "minimum": 0, "maximum": 100},
    )
    assert json.loads(said(chat(user(image(EVENT[5])), response_format=wanted))) == {
        "title": "Man walks up a wet driveway",
        "description": "A man walks up a wet driveway in the rain.",
        "confidence": 70,
    }


@pytest.mark.parametrize(
    ("name", "field", "expected"),
    [
        ("confidence", {"type": "number"}, 0.678),
        ("confidence", {"type": "integer"}, 68),
        ("confidence", {"type": "number", "description": "From 0 to 100"}, 67.8),
        ("confidenceScore", {"type": "integer", "minimum": 1, "maximum": 10}, 7),
        ("visibility_percent", {"type": "number"}, 25),
    ],
)
def test_a_share_is_given_on_the_schema_s_scale(name, field, expected):
    assert filled(field, name) == expected


def seeing(*names):
    return Caption("", "matched", tags={"animal": 0.0}, objects=[PERSON | {"name": name} for name in names])


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("people", {}, 2),
        ("person_count", {}, 2),
        ("numVehicles", {}, 3),
        ("number_of_cars", {}, 1),
        ("buses", {}, 1),
        ("animals_detected", {}, 0),
        ("q1", {"description": "How many people are there in the picture?"}, 2),
        ("vehicles", {"description": "The total", "maximum": 9}, 3),
        ("vehicles", {"maximum": 2}, "refused"),
    ],
)
def test_an_integer_counts_the_objects(name, more, expected):
    street = seeing("person", "car", "person", "bus", "bicycle", "boat")
    assert filled({"type": "integer"} | more, name, street) == expected


def test_with_no_detector_or_no_visibility_there_is_no_number():
    for name in ("people", "visibility"):
        assert filled({"type": ["number", "null"]}, name, Caption("A man.", "matched")) is None


def test_an_event_counts_the_most_that_one_frame_shows():
    event = events.join(None, [seeing("person", "car"), seeing("person", "person"), seeing("truck", "animal")])
    assert [filled({"type": "integer"}, name, event) for name in ("people", "vehicles", "animals")] == [2, 1, 1]


@pytest.mark.parametrize("probability", [0.5, None], ids=["cannot tell", "not understood"])
def test_a_question_with_no_answer_gives_no_value(probability):
    def answer(prompt):
        return {"probability": {"shut": 0.3, "closed": 0.9}.get(prompt.split("?")[0].split()[-1], probability)}

    assert filled({"type": "boolean"}, answer=answer) == "refused"
    assert filled({"type": ["boolean", "null"]}, answer=answer) is None
    options = [["open", "shut"], ["open", "none"], ["open", "unknown"], ["open", "closed"]]
    assert [filled({"enum": each}, "gate", answer=answer) for each in options] == [
        *["refused"] * 2,
        "unknown",
        "closed",
    ]


def test_a_guess_is_in_no_answer_s_text():
    wanted = shaped(**{name: {"type": "string"} for name in ("title", "description", "scene")})
    with serving(NumberReader(lambda *_: WITHHELD)) as server, client_of(server) as client:
        for frames, options in product((EVENT[:1], EVENT), ({}, {"response_format": wanted})):
            answer = client.chat.completions.create(model="raincap", messages=[user(*map(image, frames))], **options)
            assert "car and a person" in said(answer) and "horse" not in said(answer).lower()
            assert (answer.guess, answer.objects) == (WITHHELD["guess"], WITHHELD["objects"])


def many(count, field):
    return {f"p{number}": field(number) for number in range(count)}


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"required": ["person", "dog"]}, "requires 'dog'"),
        ({"minProperties": 2}, "'minProperties'"),
        ({"anyOf": [{"required": ["dog"]}]}, "'anyOf'"),
        ({"type": "array"}, "an object"),
        ({"properties": many(65, lambda _: {"type": "boolean"})}, "64 properties"),
        (
            {"properties": many(9, lambda n: {"type": "string", "description": f"{n:1980}?".replace(" ", "o")})},
            "16,000",
        ),
        ({"properties": many(64, lambda _: {"$ref": "#/$defs/e"}), "$defs": {"e": {"enum": ["o"] * 7000}}}, "options"),
        ({"$defs": {"e": {"description": "o" * 50_000}}}, "50,000"),
    ],
)
def test_a_schema_that_cannot_be_kept_to_or_is_too_much_work_is_refused(schema, why):
    with pytest.raises(UsageError, match=why):
        Form({"properties": {"person": {"type": "boolean"}}} | schema)
