"""Copies a model, and gives the copy the mean of its style and a later round's.

    python scripts/average_styles.py MODEL LATER OUTPUT

The mean of two rounds often captions better than either (Wortsman et al., 2022). OUTPUT must be new. Its style is
stored in float16, with the later round's record of training.
"""

import argparse
from pathlib import Path

import torch

from raincap.errors import RaincapError, UsageError
from raincap.model.folder import ModelFolder
from raincap.networks.backbone import load_backbone
from raincap.research.training.blending import average_into
from raincap.research.training.job import copy_stages


def average(model: ModelFolder, later: ModelFolder, output: Path) -> None:
    if output.exists():
        raise UsageError(f"{output} exists already. Give a new folder.")
    backbone = load_backbone(model, styled=False)
    style, other = backbone.new_style(), backbone.new_style()
    model.load_into(style, "style")
    later.load_into(other, "style")
    average_into(style, other)
    copy = copy_stages(model, model.manifest.stages, ModelFolder(output, model.manifest))
    copy.save(style, "style", later.manifest.stages["style"], torch.float16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model, by name or folder")
    parser.add_argument("later", help="a model whose style was trained on from that one's")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        average(ModelFolder.find(args.model), ModelFolder.find(args.later), args.output)
    except RaincapError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
