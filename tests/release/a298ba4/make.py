"""Has commit a298ba4, release 0.1.0, write `files.tar.xz`: one of every file that it stores, some left half done.

    git worktree add ../released a298ba4
    PYTHONPATH=../released/src:../released/tests python tests/release/a298ba4/make.py

It imports that commit's modules, not today's. The models are tiny and random.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from clips import BLUE, GREEN, RED, YELLOW, ColourNamer, scene, write_clip
from conftest import draw_scene, run_in_process
from fake_model import FakeModel
from huggingface_hub import constants
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import (
    Dinov2Config,
    Dinov2Model,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    PreTrainedTokenizerFast,
)
from watchers import Lookout, receiver, upload

import raincap
from raincap.datasets import rainy_set
from raincap.errors import RaincapError
from raincap.research.adaptation.measuring import Bench
from raincap.research.training.checkpoint import checkpoint_file, read_state
from raincap.research.training.recipe import PACKAGED, read_recipe

COMMIT = "0" * 40
SCHEDULE = "steps = 2, batch = 2, learning_rate = 0.02, validate_every = 1, validation_photos = 1"
SETTINGS = f"""restorer = {{ light = [4, 4], transmission = [4, 4], streaks = [4, 4] }}
reader = {{ name = "tiny/dino", revision = "{COMMIT}", side = 28, blocks = [1, 2], feature_size = 16 }}
[backbone]
kind = "smolvlm"
name = "tiny/smolvlm"
revision = "{COMMIT}"
rank = 2
style_rank = 2
max_tokens = 6
answers = true
"""
STAGES = {
    "restorer": f"{{ {SCHEDULE}, size = 32 }}",
    "match": f'{{ {SCHEDULE}, size = 32, optimizer = "muon" }}',
    "gate": '{ steps = 2, mix = [{ photos = 4 }, { photos = 4, weather = "paper" }] }',
    "style": f"{{ {SCHEDULE}, questions = 1.0, mix = [{{}}] }}",
    "reader": f"{{ {SCHEDULE} }}",
}
ROUNDS = f"""[round.encoder]
recipe = "smolvlm.toml"
stages = ["restorer", "match"]
[round.words]
start_from = "encoder"
train.style = {{ {SCHEDULE} }}
[round.more]
start_from = "words"
seed = 1
train.style = {{ {SCHEDULE} }}
[round.mean]
start_from = "words"
average_with = "more"
"""
CAMERAS = """output = "rows.jsonl"
save = "frames"
every = 1

[cameras.yard]
source = "yard"
backlog = true
when = ["flood", { if = "Is it yellow?", name = "gate open" }]

[cameras.road]
source = "road"
backlog = true
"""
RESULTS = {
    "out.txt": "--output results/out.txt",
    "out.jsonl": "--output results/out.jsonl",
    "out.csv": "--output results/out.csv",
    "out.json": "--output results/out.json",
    "out.html": "--output results/out.html",
    "metadata.jsonl": "--format imagefolder --output results/metadata.jsonl",
}


def run(command, status=0):
    assert run_in_process(*command.split()) == status, command
    return command


def save_backbones():
    def snapshot(name):
        return Path(f"hub/models--tiny--{name}/snapshots/{COMMIT}")

    marks = ["<unk>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"]
    words = [*marks, "User", "Assistant", ":", "A", "red", "green", "ball", "box", "lies", "."]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(marks)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("Yes", "red"), normalizers.Replace("No", "A")])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("backbone")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.2
    config = Idefics3Config(
        vision_config={**sizes, "image_size": 32, "patch_size": 4},
        text_config={**sizes, "model_type": "llama", "vocab_size": len(words), "num_key_value_heads": 1},
        scale_factor=2,
        image_token_id=words.index("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    for weight in (model.lm_head.weight, model.model.connector.modality_projection.proj.weight):
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained("backbone")
    snapshot("smolvlm").parent.mkdir(parents=True)
    Path("backbone").replace(snapshot("smolvlm"))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7, "image_size": 42}
    Dinov2Model(Dinov2Config(**sizes, initializer_range=0.2, layerscale_value=0.5)).save_pretrained(snapshot("dino"))


def save_photos():
    """With a labels file, as `data/labels.jsonl` is."""
    Path("photos/images").mkdir(parents=True)
    rows = []
    for number, split in enumerate(["train"] * 4 + ["validation"] * 2 + ["test"] * 2):
        photo, captions = draw_scene(number)
        photo.resize((32, 24)).save(f"photos/images/{number}.png")
        odd = bool(number % 2)
        row = {"file_name": f"images/{number}.png", "split": split, "text": captions, "scene": captions[:2]}
        row |= {"weather": "fog" if odd else "none", "strength": 2 * odd, "flood": False, "night": number % 4 == 2}
        row |= {"person": odd, "vehicle": not odd, "questions": [{"question": "A ball?", "answer": "yes"}]}
        rows.append(row | {"labels": "model-labelled", "format_version": 1})
    Path("photos/metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_recipes():
    shutil.copytree(PACKAGED, "recipes")
    stages = "".join(f"{stage} = {settings}\n" for stage, settings in STAGES.items())
    Path("recipes/smolvlm.toml").write_text(f"{SETTINGS}[train]\n{stages}")
    Path("recipes/rounds.toml").write_text(SETTINGS + ROUNDS)
    files = [file for file in sorted(Path("recipes").iterdir()) if "[round." not in file.read_text()]
    return {file.name: read_recipe(file).model_dump(mode="json") for file in files}


def train(recipe, stage, watched, within=""):
    """Trains in models/, and keeps a copy of the folder as it was when the stage `watched` paused after one step."""
    folder, paused = Path("models", recipe), Path("paused", f"{recipe}-{watched}")
    command = f"train {stage} recipes/{recipe}.toml --captions photos --output"
    checkpoint = checkpoint_file(Path(within), watched)
    while not (folder / checkpoint).exists():  # A run that stores features first pauses after those.
        run(f"{command} {folder} --minutes 0")
    shutil.copytree(folder, paused)
    run(f"{command} {folder}")
    loss = read_state(folder / checkpoint).history[-1].training["loss"]
    shutil.rmtree(folder / "runs")
    return {"command": f"{command} {paused}", "checkpoint": str(paused / checkpoint), "next_loss": loss}


def outputs_of(model):
    """What each method makes of one photo."""
    captioner, photo, found = raincap.load(model, speed="accurate"), Image.open("photos/images/5.png"), {}
    for method in captioner.methods:
        caption, encoder = captioner.caption(photo, method=method), captioner.encoder(method)
        features = encoder.encode(encoder.prepare(photo))[0, 0, :8].tolist()
        found[method] = {"text": caption.text, "scene": caption.scene, "tags": caption.tags}
        found[method]["numbers"] = [caption.confidence, caption.visibility, *features]
    return found


def adapt():
    command = "adapt models/smolvlm --images photos/images --held-out 1 --weather paper --output"
    run(f"{command} models/adapted --steps 1")
    with patch.object(Bench, "measure", side_effect=KeyboardInterrupt):
        run(f"{command} paused/adapt --steps 1", 130)
    return f"{command} paused/adapt --steps 2"


def synthesise():
    command = "synth photos/metadata.jsonl --workers 1 --output"
    run(f"{command} sets/whole")
    make, made = rainy_set.make_photo, []

    def make_three(*arguments):
        if len(made) == 3:
            raise KeyboardInterrupt
        made.append(make(*arguments))
        return made[-1]

    with patch.object(rainy_set, "make_photo", make_three):
        return run(f"{command} sets/half", 130)


def forget_this_folder(log):
    log.write_text(log.read_text().replace(str(Path.cwd()), "/elsewhere"))


def caption():
    """Results of the model named `default`, each cut off within its third row as a kill would leave it."""
    Path("results/in").mkdir(parents=True)
    for width, stem in enumerate("abc", 1):
        Image.new("RGB", (width, 5)).save(f"results/in/{stem}.png")
    commands, model = {}, FakeModel()
    model.says = {"a.png": {"scene": "A bus.", "weather": "rain", "tags": {"rain": 0.9, "flood": 0.1}}}
    with patch.dict(vars(raincap), load=model.load):
        for name, options in RESULTS.items():
            commands[name] = run(f"caption results/in {options}")
            file = Path("results", name)
            file.write_bytes(file.read_bytes()[: file.read_bytes().rindex(b"3 wide")])
            forget_this_folder(Path(f"results/.{name}.raincap"))
        shutil.copytree("results/in", "sidecars")
        for format in ("txt-sidecar", "xmp-sidecar", "xmp-description"):
            run(f"caption sidecars/a.png sidecars/b.png --format {format}")
    return commands


class StopsAtBlue(ColourNamer):
    def caption(self, photo, **options):
        if (caption := super().caption(photo, **options)).text == "blue":
            raise KeyboardInterrupt
        return caption


def caption_video():
    """Of a clip that is red, green, blue and yellow for a second each."""
    Path("video").mkdir()
    write_clip(Path("video/drive.mp4"), [scene(colour) for colour in (RED, GREEN, BLUE, YELLOW) for _ in range(10)])
    commands = {}
    with patch.dict(vars(raincap), load=lambda *_, **__: StopsAtBlue()):
        for suffix in ("jsonl", "vtt", "srt", "txt"):
            commands[suffix] = run(f"caption video/drive.mp4 --output video/drive.{suffix}", 130)
            forget_this_folder(Path(f"video/.drive.{suffix}.raincap"))
    return commands


def watch():
    """In `yard`, both rules have fired with the webhook down, and it is still flooded. A clip in `road` is half done.

    The log in text was killed between noting its last row and writing it.
    """
    Path("cameras/road").mkdir(parents=True)
    Path("cameras/cameras.toml").write_text(CAMERAS)
    for number, colour in enumerate((GREEN, YELLOW, BLUE), 1):
        upload(Path("cameras/yard"), f"{number}.jpg", colour, 1_700_000_000 + 1000 * number)
    with patch.dict(vars(raincap), load=lambda *_, **__: Lookout()), receiver(listening=False) as phone:
        command = f"watch --config cameras/cameras.toml --webhook http://{phone.host}/hook --count"
        run(f"{command} 3")
        clip = write_clip(
            Path("cameras/road/1.mp4"), [scene(each) for each in (GREEN, YELLOW, BLUE) for _ in range(10)]
        )
        os.utime(clip, (1_700_004_000, 1_700_004_000))
        run(f"{command} 2")
        run(f"{(command := 'watch cameras/yard --backlog --format text --output cameras/rows.txt')} --count 2")
        with patch("raincap.cameras.journal._append", side_effect=RaincapError("killed")):
            run(f"{command} --count 1", 1)
    for log in ("rows.jsonl", ".rows.jsonl.state"):
        forget_this_folder(Path("cameras", log))


def make_files():
    watch()
    save_backbones()
    save_photos()
    notes = {"recipes": save_recipes(), "results": caption(), "video": caption_video(), "synth": synthesise()}
    notes["runs"] = {f"smolvlm-{stage}": train("smolvlm", stage, stage) for stage in STAGES}
    notes["runs"]["rounds-style"] = train("rounds", "all", "style", "runs/rounds/more")
    notes["adapt"] = adapt()
    notes["models"] = {folder.name: outputs_of(folder) for folder in sorted(Path("models").iterdir())}
    notes["evaluate"] = "evaluate photos --model models/smolvlm --speed accurate --format json"
    run(f"{notes['evaluate']} --cache cache --output evaluation.json")
    shutil.rmtree("cache")
    run("export --model models/smolvlm --output export")
    Path("notes.json").write_text(json.dumps(notes, indent=1))


def main(output):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(Path("hub").resolve()), True
        make_files()
        for file in filter(Path.is_file, Path().rglob("*")):
            for path in (folder, sys.prefix, Path(raincap.__file__).parent):
                assert os.fsencode(path) not in file.read_bytes(), f"{file} names {path}"
        shutil.make_archive(str(output / "files"), "xztar", owner="root", group="root")


if __name__ == "__main__":
    main(Path(__file__).resolve().parent)
