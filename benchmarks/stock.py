"""Captions a set's test photos with a vision-language model as it was published, to compare raincap with it.

    python benchmarks/stock.py HuggingFaceTB/SmolVLM-500M-Instruct PHOTOS.jsonl --images DATA > stock.jsonl
    raincap evaluate PHOTOS.jsonl --images DATA --weather none --method matched --results stock=stock.jsonl

The model gets raincap's prompt and one 512 px tile, and decodes greedily. Only its first sentence is kept.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from raincap import hub
from raincap.datasets.captions import read_captions
from raincap.media.images import load_image
from raincap.model.folder import ModelFolder
from raincap.model.sentences import first_sentence, tidy

MAX_TOKENS = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a SmolVLM's Hugging Face name or folder")
    parser.add_argument("captions", type=Path)
    parser.add_argument("--images", type=Path)
    args = parser.parse_args()

    folder = hub.fetch(args.model, tokenizer=True)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False, size={"longest_edge": 512})
    asked = {"type": "text", "text": ModelFolder.find("default").manifest.backbone.prompt}
    chat = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, asked]}], add_generation_prompt=True
    )
    for item in read_captions(args.captions, images=args.images, split="test"):
        inputs = processor(text=chat, images=[load_image(item.path)], return_tensors="pt")
        tokens = model.generate(
            **inputs, do_sample=False, max_new_tokens=MAX_TOKENS, stop_strings=".", tokenizer=processor.tokenizer
        )[0, inputs["input_ids"].shape[1] :]
        text = tidy(processor.decode(tokens, skip_special_tokens=True), cut_short=len(tokens) == MAX_TOKENS)
        print(json.dumps({"path": str(item.path), "caption": first_sentence(text)[0]}), flush=True)


if __name__ == "__main__":
    main()
