"""Every command, flag, route and Python name of a release is still there, and takes what it took."""

import base64
import json
import pkgutil
from importlib.metadata import entry_points
from pathlib import Path

import httpx
import numpy as np
import pytest
import typer
from clips import ColourNamer, scene, write_clip
from release import interface
from serving import photo, serving

import raincap
from raincap.cli import app, main

RELEASE = Path(__file__).parent / "release" / "0.1.0"
SAMPLES = {"bool": [None], "int": ["2"], "float": ["0.5"], "str": ["x"], "Path": ["x"]}


def released(kind):
    return json.loads((RELEASE / f"{kind}.json").read_text())


def samples(option):
    return option["takes"] if isinstance(option["takes"], list) else SAMPLES[option["takes"]]


def test_the_command_is_installed_where_it_was():
    (script,) = entry_points(group="console_scripts", name="raincap")
    assert script.load() is main is pkgutil.resolve_name("raincap.cli:main")


def test_flags_and_arguments_keep_their_defaults():
    today = interface.commands()
    for name, option in released("commands").items():
        assert today[name]["default"] == option["default"], name
        assert today[name]["many"] >= option["many"], name


def test_every_flag_is_taken_with_each_of_its_values():
    options, commands = released("commands"), typer.main.get_command(app).commands

    def words(name, value):
        flag = name.split()[1]
        return [word for word in (None if flag.isdigit() else flag, value) if word]

    for name, option in options.items():
        command = name.split()[0]
        needed = {
            other: samples(it)[0] for other, it in options.items() if it["required"] and other.split()[0] == command
        }
        for value in samples(option):
            line = [word for each in (needed | {name: value}).items() for word in words(*each)]
            commands[command].make_context(command, line)  # It raises at a word that it does not take, or lacks.


@pytest.mark.parametrize(("name", "before"), released("python").items(), ids=released("python"))
def test_a_call_that_was_right_still_is(name, before):
    today = interface.python_name(name)
    for part in ("bases", "fields", "parameters"):
        assert set(before.get(part, [])) <= set(today.get(part, []))
    old, new = before.get("parameters", []), today.get("parameters", [])
    by_position = [each for each in old if each.startswith("POSITIONAL")]
    assert new[: len(by_position)] == by_position
    assert all("=" in each or each.startswith("VAR") for each in set(new) - set(old)), "a new argument needs a default"


def test_routes_keep_their_parameters_and_fields():
    today = interface.routes()
    for name, before in released("routes").items():
        assert before["parameters"].items() <= today[name]["parameters"].items(), name
        assert set(before["request"]) <= set(today[name]["request"]), name
        assert set(before["answer"]) <= set(today[name]["answer"]), name


def test_every_route_answers():
    url = f"data:image/png;base64,{base64.b64encode(photo(7)).decode()}"
    chat = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    routes = released("routes") | {name: {"parameters": {}, "answer": []} for name in ("GET /", "GET /docs")}
    with serving() as server, httpx.Client(base_url=f"http://127.0.0.1:{server.port}", trust_env=False) as client:
        for name, route in routes.items():
            method, path = name.format(name="raincap").split()
            body = {} if method == "GET" else {"json": chat} if route["request"] else {"content": photo(7)}
            defaults = {key: value for key, value in route["parameters"].items() if value is not None}
            answer = client.request(method, path, params=defaults, **body)
            assert answer.status_code == 200, name
            assert all(field in answer.json() for field in route["answer"]), name


def test_the_programs_in_the_released_docs_run(tiny_model, tmp_path):
    from raincap.evaluation.metrics import Scorer, compare
    from raincap.media.images import load_image, to_float
    from raincap.video import VideoError, caption_video
    from raincap.weather.streaks import NoiseStreaks
    from raincap.weather.synthesis import Weather, render

    rainy = raincap.add_rain(scene(0), weather="paper", seed=0, depth=None)
    captioner = raincap.load(tiny_model, device="cpu", speed="accurate")
    one = captioner.caption(rainy, method="plain", batch_size=1, prompt=None, detail=False)
    again, failed = captioner.stream([rainy, tmp_path / "gone.jpg"], method="plain")
    assert (str(again), type(failed)) == (one.text, raincap.ImageError)
    assert len({one, again}) == 1
    restored = raincap.load_restorer(tiny_model, device="cpu").derain(rainy, layers=True)
    assert {each.size for each in (restored.image, restored.light, restored.transmission, restored.streaks)} == {
        (128, 96)
    }

    clean = to_float(load_image(scene(0)))
    made = render(clean, Weather(beta=3, streaks=(NoiseStreaks(angle=20),)), np.random.default_rng(0))
    veiled = made.transmission * (clean + made.streaks) + (1 - made.transmission) * made.light
    np.testing.assert_allclose(made.rainy, veiled.clip(0, 1), atol=0.51 / 255)  # Eq. 4, rounded to 8 bits

    scores = Scorer([["a dog runs on the grass"], ["a cat sits"]]).score(["a dog runs on the grass", "a cat sits"])
    assert (scores.values["Bleu_1"], compare(scores, scores)["Bleu_4"]) == pytest.approx((1, 1))

    write_clip(tmp_path / "clip.mp4", [scene(0)] * 10)
    (timed,) = caption_video(ColourNamer(), tmp_path / "clip.mp4", every=2)
    assert (timed.start, timed.text, timed.caption.visibility) == (0, "red", 0.5)
    with pytest.raises(VideoError):
        list(caption_video(ColourNamer(), tmp_path / "gone.mp4"))
