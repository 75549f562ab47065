"""Has a released raincap write one of every file that it stores, and list what programs can call in it.

    git worktree add ../released 1288b54
    PYTHONPATH=../released/src:../released/tests python tests/release/make.py tests/release/0.1.0

The models are tiny and random. `tests/test_release_*.py` read what this writes. Run it once for a release.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import interface
import torch
from conftest import draw_scene, run_in_process
from fake_model import FakeModel
from huggingface_hub import constants
from PIL import Image
from raincap.adaptation.measuring import Bench
from raincap.training.checkpoint import checkpoint_file, read_state
from raincap.training.recipe import PACKAGED, read_recipe
from tiny_captioners import save_captioner
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    PreTrainedTokenizerFast,
    ResNetConfig,
    ResNetModel,
)

import raincap
from raincap.datasets import rainy_set

COMMIT = "0" * 40
SCHEDULE = "steps = 2, batch = 2, learning_rate = 0.02, validate_every = 1, validation_photos = 1"
BACKBONES = {
    "smolvlm": f'kind = "smolvlm", name = "tiny/smolvlm", revision = "{COMMIT}", rank = 2, style_rank = 2, '
    "max_tokens = 6",
    "local": 'kind = "smolvlm", name = "backbone", rank = 2, max_tokens = 6',
    "git": f'kind = "transformers", name = "tiny/git", revision = "{COMMIT}", rank = 2, max_tokens = 6',
    "attend-tell": f'kind = "attend-tell", name = "tiny/resnet", revision = "{COMMIT}", input_size = 32, grid = 2, '
    "embedding = 8, attention = 8, hidden = 8, min_count = 1, max_words = 6, beam = 2",
}
STAGES = {
    "smolvlm": ["restorer", "match", "source", "style"],
    "local": ["restorer", "match"],
    "git": ["restorer", "match"],
    "attend-tell": ["target"],
}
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
    shutil.copytree("backbone", snapshot("smolvlm"))
    ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[8] * 4, depths=[1] * 4)).save_pretrained(
        snapshot("resnet")
    )
    save_captioner("git", snapshot("git"))


def save_photos():
    Path("photos/images").mkdir(parents=True)
    entries = []
    for number, split in enumerate(["train"] * 4 + ["val"] + ["test"] * 3):
        photo, captions = draw_scene(number)
        photo.resize((32, 24)).save(f"photos/images/{number}.png")
        entries.append({"filename": f"{number}.png", "split": split, "sentences": [{"raw": each} for each in captions]})
    Path("photos/dataset_photos.json").write_text(json.dumps({"images": entries}))


def save_recipes():
    shutil.copytree(PACKAGED, "recipes")
    for name, backbone in BACKBONES.items():
        Path(f"recipes/{name}.toml").write_text(
            f"backbone = {{ {backbone} }}\n"
            "restorer = { light = [4, 4], transmission = [4, 4], streaks = [4, 4] }\n"
            "[train]\n"
            f"target = {{ {SCHEDULE} }}\n"
            f"restorer = {{ {SCHEDULE}, size = 32 }}\n"
            f'match = {{ {SCHEDULE}, size = 32, optimizer = "muon" }}\n'
            f"source = {{ {SCHEDULE}, size = 32 }}\n"
            f'style = {{ {SCHEDULE}, speeds = ["accurate"] }}\n'
            f'joint = {{ {SCHEDULE}, sizes = [24, 32], start_from = "models/smolvlm" }}\n'
        )
    return {file.name: read_recipe(file).model_dump(mode="json") for file in sorted(Path("recipes").iterdir())}


def train(recipe, stage):
    """Trains a stage in models/, and keeps a copy of the folder as it was when the run paused after one step."""
    folder, paused = Path("models", "joint" if stage == "joint" else recipe), f"paused/{recipe}-{stage}"
    command = f"train {stage} recipes/{recipe}.toml --captions photos --output"
    while not checkpoint_file(folder, stage).exists():  # A run that stores features first pauses after those.
        run(f"{command} {folder} --minutes 0")
    shutil.copytree(folder, paused)
    run(f"{command} {folder}")
    loss = read_state(checkpoint_file(folder, stage)).history[-1].training["loss"]
    shutil.rmtree(folder / "runs")
    return {"command": f"{command} {paused}", "checkpoint": f"{paused}/runs/{stage}.safetensors", "next_loss": loss}


def outputs_of(model):
    """What each method makes of one photo."""
    captioner, photo, found = raincap.load(model, speed="accurate"), Image.open("photos/images/5.png"), {}
    for method in captioner.methods:
        caption, encoder = captioner.caption(photo, method=method), captioner.encoder(method)
        features = encoder.encode(encoder.prepare(photo))[0, 0, :8].tolist()
        found[method] = {"text": caption.text, "numbers": [caption.confidence, caption.visibility, *features]}
    return found


def adapt():
    command = "adapt models/local --images photos/images --held-out 1 --weather paper --output"
    run(f"{command} models/adapted --steps 1")
    with patch.object(Bench, "measure", side_effect=KeyboardInterrupt):
        run(f"{command} paused/adapt --steps 1", 130)
    return f"{command} paused/adapt --steps 2"


def synthesise():
    command = "synth photos/dataset_photos.json --workers 1 --output"
    run(f"{command} sets/whole")
    make, made = rainy_set.make_photo, []

    def make_three(*arguments):
        if len(made) == 3:
            raise KeyboardInterrupt
        made.append(make(*arguments))
        return made[-1]

    with patch.object(rainy_set, "make_photo", make_three):
        return run(f"{command} sets/half", 130)


def caption():
    """Results of the model named `default`, each cut off within its third row as a kill would leave it."""
    Path("results/in").mkdir(parents=True)
    for width, stem in enumerate("abc", 1):
        Image.new("RGB", (width, 5)).save(f"results/in/{stem}.png")
    commands = {}
    with patch.dict(vars(raincap), load=FakeModel().load):
        for name, options in RESULTS.items():
            commands[name] = run(f"caption results/in {options}")
            file, log = Path("results", name), Path(f"results/.{name}.raincap")
            file.write_bytes(file.read_bytes()[: file.read_bytes().rindex(b"3 wide")])
            log.write_text(log.read_text().replace(str(Path.cwd()), "/elsewhere"))
        shutil.copytree("results/in", "sidecars")
        for kind in ("txt", "xmp"):
            run(f"caption sidecars/a.png sidecars/b.png --format {kind}-sidecar")
    return commands


def make_files():
    save_backbones()
    save_photos()
    notes = {"recipes": save_recipes(), "results": caption(), "synth": synthesise()}
    runs = [(recipe, stage) for recipe, stages in STAGES.items() for stage in stages] + [("smolvlm", "joint")]
    notes["runs"] = {f"{recipe}-{stage}": train(recipe, stage) for recipe, stage in runs}
    notes["adapt"] = adapt()
    notes["models"] = {folder.name: outputs_of(folder) for folder in sorted(Path("models").iterdir())}
    notes["evaluate"] = "evaluate photos --model models/smolvlm --speed accurate --format json --cache cache"
    run(f"{notes['evaluate']} --output evaluation.json")
    run("export --model models/smolvlm --output export")
    Path("notes.json").write_text(json.dumps(notes, indent=1))


def main(output):
    output.mkdir(exist_ok=True)
    listed = {"commands": interface.commands(), "routes": interface.routes(), "python": interface.python_names()}
    for kind, entries in listed.items():
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        (output / f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(Path("hub").resolve()), True
        make_files()
        for file in filter(Path.is_file, Path().rglob("*")):
            for path in (folder, sys.prefix, Path(raincap.__file__).parent):
                assert os.fsencode(path) not in file.read_bytes(), f"{file} names {path}"
        shutil.make_archive(str(output / "files"), "xztar", owner="root", group="root")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
