"""How often a ResNet-50 classifier gives a rainy photo the class that it gives the clear one.

python benchmarks/matching.py CLEAN_PHOTOS TEST_PHOTOS --steps 1000
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from transformers import ResNetForImageClassification

import raincap
import raincap.nn
from raincap.media.images import load_image
from raincap.media.paths import find_images
from raincap.networks.tensors import to_square
from raincap.research.evaluation.statistics import mean_interval

MODEL, SIDE = "microsoft/resnet-50", 224


class Features(nn.Module):
    """The final features, nine in ten of which are zero."""

    def __init__(self, resnet):
        super().__init__()
        self.resnet = resnet

    def forward(self, images):
        mean, spread = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return self.resnet((images - mean) / spread).last_hidden_state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--photos", type=int, default=1000)
    options = parser.parse_args()

    classifier = ResNetForImageClassification.from_pretrained(MODEL).eval()
    encoder = Features(classifier.resnet)
    matched = raincap.nn.match(encoder, options.clean, options.steps, weather="paper", on_validation=print)
    ways = {"plain": encoder, "restored": nn.Sequential(raincap.nn.Restorer(), encoder), "matched": matched}
    agrees, distances = {name: [] for name in ways}, {name: [] for name in ways}
    for path in find_images([options.test])[: options.photos]:
        photo = load_image(path)
        with torch.no_grad():
            clear, rainy = encoder(to_square(photo, SIDE)), to_square(raincap.add_rain(photo), SIDE)
            for name, way in ways.items():
                ours, theirs = classifier.classifier(torch.cat([features := way(rainy), clear]).mean((2, 3))).argmax(1)
                agrees[name].append(bool(ours == theirs))
                distances[name].append(((features - clear).square().sum() / clear.square().sum()).item())
    for name in ways:
        share, distance = mean_interval(agrees[name]), mean_interval(distances[name])
        print(
            f"{name:10}same class {share.value:.0%} [{share.low:.0%}, {share.high:.0%}], "
            f"squared error {distance.value:.2f} [{distance.low:.2f}, {distance.high:.2f}], of {len(agrees[name])}"
        )


if __name__ == "__main__":
    main()
