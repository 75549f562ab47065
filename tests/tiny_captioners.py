"""Tiny random captioners of transformers' real classes, each with its own kind of tokenizer files."""

import json

import torch
import transformers as hf

WORDS = ["a", "dog", "cat", "runs", "sits", "here", "red", "ball", "on", "grass"]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES["initializer_range"] = 0.5  # Large enough for the words to depend on the photo.
SIDES = {"blip": 48, "git": 32, "vit": 40, "deit": 32, "beit": 32, "swin": 32}


def save_captioner(family, folder):
    """`family` is blip, git, or the type of a VisionEncoderDecoder's encoder."""
    torch.manual_seed(1)
    side = SIDES[family]
    vision, size = {**SIZES, "image_size": side, "patch_size": 8}, {"height": side, "width": side}
    folder.mkdir(parents=True, exist_ok=True)
    if family in ("blip", "git"):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        (folder / "vocab.txt").write_text("\n".join(words) + "\n")
        text = {**SIZES, "vocab_size": len(words), "bos_token_id": 2, "pad_token_id": 0}
    if family == "blip":
        config = hf.BlipConfig(text_config={**text, "sep_token_id": 3, "eos_token_id": 1}, vision_config=vision)
        model, processor = hf.BlipForConditionalGeneration(config), hf.BlipImageProcessorPil(size=size)
    elif family == "git":
        model = hf.GitForCausalLM(hf.GitConfig(vision_config=vision, eos_token_id=3, **text))
        processor = hf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=size)
    else:
        words = ["<|endoftext|>", *(f"Ġ{word}" for word in WORDS)]
        (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
        (folder / "merges.txt").write_text("#version: 0.2\n")
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
        if family == "swin":
            vision = {"image_size": side, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
        decoder = hf.GPT2Config(
            vocab_size=len(words), n_embd=24, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, initializer_range=0.5
        )
        encoder = hf.AutoConfig.for_model(family, **vision)
        model = hf.VisionEncoderDecoderModel(
            hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
        )
        model.generation_config.update(decoder_start_token_id=0, eos_token_id=0, pad_token_id=0)
        processor = hf.ViTImageProcessorPil(size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.1])
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and "position" not in name and "wpe" not in name:
            torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor
