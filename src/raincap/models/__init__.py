"""The restorer, the captioning backbones and the model folder."""
