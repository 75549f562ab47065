"""Captions a set's test photos with a vision-language model as it was published, to compare raincap with it.

    python benchmarks/stock.py HuggingFaceTB/SmolVLM-500M-Instruct PHOTOS.jsonl --images DATA > stock.jsonl
    raincap evaluate PHOTOS.jsonl --images DATA --weather none --method matched --results stock=stock.jsonl

The model gets raincap's prompt and one 512 px tile, and decodes greedily after "A". Only its first sentence is kept.
"""

import argparse
import json
from pathlib import Path

from captioning_contenders import load_stock

from raincap.datasets.captions import read_captions
from raincap.model.folder import ModelFolder
from raincap.model.sentences import first_sentence
from raincap.system import hub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a SmolVLM's Hugging Face name or folder")
    parser.add_argument("captions", type=Path)
    parser.add_argument("--images", type=Path)
    args = parser.parse_args()

    settings = ModelFolder.find("default").manifest.backbone
    caption = load_stock(hub.fetch(args.model, tokenizer=True), settings.prompt, settings.max_tokens, tiled=False)
    for item in read_captions(args.captions, images=args.images, split="test"):
        print(json.dumps({"path": str(item.path), "caption": first_sentence(caption(item.path))[0]}), flush=True)


if __name__ == "__main__":
    main()
