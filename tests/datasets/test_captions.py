"""Caption files in every supported form, and the mistakes people make in them."""

import csv
import json
import random
from pathlib import Path

import pytest

from raincap.datasets.captions import read_captions, require_images
from raincap.errors import DataError

SET = {"a b.jpg": ('A dog, "Rex", runs.', "A wet dog; it runs."), "雨.jpg": ("A café.", "It's #1.")}
PAIRS = [(name, caption) for name, captions in SET.items() for caption in captions]


def coco(captions, first_id=1):
    numbered = list(enumerate(captions.items(), first_id))
    images = [{"id": n, "file_name": name} for n, (name, _) in numbered]
    annotations = [{"image_id": n, "caption": text} for n, (_, texts) in numbered for text in texts]
    return json.dumps({"images": images, "annotations": annotations}, indent=1)


def karpathy(*images):
    return json.dumps({"images": [{"sentences": [{"raw": "A dog."}], **image} for image in images]})


def table(header, rows, delimiter=","):
    quoted = [['"' + cell.replace('"', '""') + '"' for cell in row] for row in rows]
    return "".join(delimiter.join(row) + "\n" for row in [header, *quoted])


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FORMS = {
    "captions.json": coco(SET),
    "dataset_x.json": karpathy(
        *({"filename": name, "sentences": [{"raw": text} for text in texts]} for name, texts in SET.items())
    ),
    "Flickr8k.token.txt": "".join(f"{name}#{n % 2}\t{text}\n" for n, (name, text) in enumerate(PAIRS)),
    "metadata.jsonl": lines(*({"file_name": name, "text": texts} for name, texts in SET.items())),
    "captions.jsonl": lines(*({"file_name": name, "caption": text} for name, text in PAIRS)),
    "captions.txt": table(["image", "caption"], PAIRS),
    "captions.csv": "Rain set\n" + table(["File Name", "Text"], PAIRS, ";") + ";\n",
    "captions.tsv": table(["path", "caption_1", "caption_2"], [(n, *t) for n, t in SET.items()], "\t"),
    "metadata.csv": table(["file_name", "text"], [(name, str(list(texts))) for name, texts in SET.items()]),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_set(tmp_path, name, windows):
    text = "\ufeff\r\n" + FORMS[name].replace("\n", "\r\n\r\n") if windows else FORMS[name]
    write(tmp_path, {name: text} | {f"photos/{image}": "" for image in SET})
    items = read_captions(tmp_path)
    assert {item.path: item.captions for item in items} == {tmp_path / "photos" / n: t for n, t in SET.items()}
    assert read_captions(tmp_path / name) == items


@pytest.mark.parametrize("seed", range(15))
def test_what_the_csv_module_writes_comes_back(tmp_path, seed):
    rng = random.Random(seed)
    rows = [(f"{n}.jpg", "".join(rng.choices("ab é,;|\"'\t\n#", k=12)) + "x") for n in range(8)]
    with (tmp_path / "set.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=rng.choice(",;\t|")).writerows([("image", "caption"), *rows])
    found = [(item.id, *item.captions) for item in read_captions(tmp_path / "set.csv")]
    assert found == [(name, " ".join(caption.split())) for name, caption in rows]


def test_a_tab_separated_caption_may_start_with_a_quotation(tmp_path):
    write(tmp_path, {"captions.tsv": 'image\tcaption\n1.jpg\t"Stop" says a sign\n'})
    assert read_captions(tmp_path)[0].captions == ('"Stop" says a sign',)


def test_mscoco_layout(tmp_path, monkeypatch):
    write(
        tmp_path,
        {
            "annotations/captions_train2014.json": coco({"t.jpg": ["A cat."]}),
            "annotations/captions_val2014.json": coco({"v.jpg": ["A dog."]}, first_id=2),
            "annotations/instances_val2014.json": "{}",
            "train2014/t.jpg": "",
            "val2014/v.jpg": "",
        },
    )
    train, val = read_captions(tmp_path)
    assert (train.id, train.split, train.path) == ("1", "train", tmp_path / "train2014/t.jpg")
    assert (val.id, val.split, val.path) == ("2", "val", tmp_path / "val2014/v.jpg")
    assert read_captions(tmp_path, split="validation") == [val]
    monkeypatch.chdir(tmp_path / "annotations")
    assert read_captions(Path("captions_val2014.json")) == [val]


def test_karpathy_restval_is_training_data(tmp_path):
    images = [
        {"filename": f"{split}.jpg", "filepath": "val2014", "split": split, "cocoid": n}
        for n, split in enumerate(["train", "restval", "test"])
    ]
    write(tmp_path, {"dataset_coco.json": karpathy(*images)})
    items = read_captions(tmp_path, images=Path("elsewhere"), split="train")
    assert [item.id for item in items] == ["0", "1"]
    assert items[1].path == Path("elsewhere/val2014/restval.jpg")
    with pytest.raises(DataError, match=r"no split 'tset'.*test, train"):
        read_captions(tmp_path, split="tset")


def test_flickr_split_lists(tmp_path):
    tokens = "".join(f"{n}.jpg#0\tA dog .\n" for n in range(4))
    files = {f"Flickr_8k.{split}Images.txt": f"{n}.jpg\r\n" for n, split in enumerate(["train", "dev", "test"])}
    files |= {"Flickr8k.token.txt": tokens, "Flickr8k.lemma.token.txt": tokens}
    write(tmp_path / "Flickr8k_text", files)
    write(tmp_path, {"Flicker8k_Dataset/1.jpg": ""})
    items = read_captions(tmp_path)
    assert [item.split for item in items] == ["train", "val", "test", None]
    assert items[0].path == tmp_path / "Flicker8k_Dataset/0.jpg"


def test_imagefolder_with_a_folder_for_each_split_and_other_fields(tmp_path):
    row = lines({"file_name": "rain\\1.jpg", "text": "A dog.", "visibility": "poor"})
    test, train = read_captions(write(tmp_path, {"train/metadata.jsonl": row, "test/metadata.jsonl": row}))
    assert (train.id, train.path) == ("train/rain/1.jpg", tmp_path / "train/rain/1.jpg")
    assert (test.split, test.extra) == ("test", {"visibility": "poor"})


def test_missing_images_are_listed(tmp_path):
    items = read_captions(write(tmp_path, {"captions_val.json": coco(SET), "val/a b.jpg": ""}))
    require_images(items[:1])
    with pytest.raises(DataError, match=r"1 of 2 images are missing: .*val.雨\.jpg$"):
        require_images(items)


def test_empty_captions_are_named_and_left_out(tmp_path, caplog):
    captions = {"some.jpg": ["A dog.", " "], "none.jpg": [None], "all.jpg": ["A cat."]}
    write(tmp_path, {"metadata.jsonl": lines(*({"file_name": n, "text": t} for n, t in captions.items()))})
    assert [item.captions for item in read_captions(tmp_path)] == [("A dog.",), ("A cat.",)]
    assert [message.split()[-1] for message in caplog.messages] == ["some.jpg", "none.jpg"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no caption file"),
        ({"captions.json": "", "metadata.csv": ""}, r"several.*captions\.json, .*metadata\.csv"),
        ({"captions_val2014.json": "", "captions_val2017.json": ""}, "several"),
        ({"captions.json": coco(SET), "x/雨.jpg": "", "y/雨.jpg": ""}, r"could be in .*x, .*y"),
        ({"captions.json": " \n"}, "is empty"),
        ({"captions.json": coco(SET)[:-9]}, r"line \d+: not valid JSON"),
        ({"captions.json": "[" * 100_000}, "nested too deeply"),
        ({"captions.json": "9" * 5000}, "too long a number"),
        ({"captions.json": "[]"}, "holds no captions"),
        ({"captions.json": "[1]"}, "entry 1: expected an object"),
        ({"captions.json": coco(SET).replace('"id": 2', '"id": 7')}, "missing from 'images': 2"),
        ({"captions.json": coco(SET).replace('id": 2', 'id": 1')}, "repeats these ids: 1"),
        ({"captions.json": coco(SET).replace('"caption"', '"bbox"')}, "has no 'caption'"),
        ({"dataset_x.json": karpathy({"filename": "1.jpg"}, {"filename": "1.jpg"})}, "ids: 1.jpg"),
        ({"x.token": "1.jpg#0\tA\n1.jpg#0\tB\n"}, "ids: 1.jpg#0"),
        ({"x.token": "1.jpg#0\tA\n\nB\n"}, "line 3"),
        ({"x.token": "1.jpg#0\tA dog\tchecked\n"}, "line 1"),
        ({"metadata.jsonl": FORMS["metadata.jsonl"] * 2}, "ids: a b.jpg, 雨.jpg"),
        (
            {"metadata.jsonl": "\n" + lines({"file_name": "1.jpg", "text": 3})},
            "line 2: a caption must be text",
        ),
        ({"metadata.jsonl": lines({"text": "A dog."})}, "no 'file_name'"),
        ({"metadata.csv": "1.jpg,A dog\n"}, "no header"),
        ({"metadata.csv": "image,text\n1.jpg,A dog, wet\n"}, "line 2: more cells"),
        ({"metadata.csv": 'image,text\n1.jpg,"A dog\n2.jpg,A cat\n'}, "line 2: .*double quote"),
        ({"metadata.csv": "image,text,split\n1.jpg,A,train\n1.jpg,B,test\n"}, "1.jpg is in two splits"),
        ({"metadata.csv": "image,text\n1.jpg,café".encode("cp1252")}, "Save it as UTF-8"),
    ],
)
def test_mistakes_are_named(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_captions(write(tmp_path, files))
