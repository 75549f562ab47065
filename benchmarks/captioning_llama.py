"""llama.cpp as a contender: the pretrained SmolVLM as GGUF, behind a `llama-server` of our own on loopback.

Packaged builds of llama.cpp come without its conversion script, so the two files are written here.
"""

import base64
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from captioning_contenders import OPENING, Job, Result, one_by_one, peak_gigabytes

from raincap.errors import RaincapError
from raincap.storage import atomic_path

TYPES = ("q8_0", "f16", "f32")
_MARKER = "<__media__>"


def files(backbone: Path, folder: Path, kind: str) -> list[Path]:
    return [folder / f"{backbone.name}-{part}-{kind}.gguf" for part in ("language", "vision")]


def convert(backbone: Path, targets: list[Path], kind: str) -> None:
    import gguf
    import torch
    from raincap.networks.smolvlm.checkpoint import Checkpoint

    checkpoint = Checkpoint(backbone, torch.device("cpu"))
    config = json.loads((backbone / "config.json").read_bytes())
    head_size = config["text_config"]["hidden_size"] // checkpoint.sizes.text_config.num_attention_heads
    for target, architecture, describe in zip(
        targets, (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.MMPROJ), (_describe_language, _describe_vision), strict=True
    ):
        names = gguf.get_tensor_name_map(architecture, 100)
        with (
            atomic_path(target) as partial,
            closing(gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture])) as out,
        ):
            describe(out, backbone, checkpoint.sizes, config)
            for name in checkpoint.files:
                in_vision = name.startswith(("model.vision_model", "model.connector"))
                if in_vision != (architecture == gguf.MODEL_ARCH.MMPROJ):
                    continue
                tensor = checkpoint[name]
                if not in_vision and name.endswith(("q_proj.weight", "k_proj.weight")):
                    # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
                    tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
                is_matrix = tensor.ndim == 2 and "position_embedding" not in name and tensor.shape[1] % 32 == 0
                stored = gguf.GGMLQuantizationType[kind.upper() if is_matrix else "F32"]
                new_name = names.get_name(name.replace("text_model.", ""), (".weight", ".bias"))
                out.add_tensor(new_name, gguf.quantize(tensor.numpy(), stored), raw_dtype=stored)
            out.write_header_to_file()
            out.write_kv_data_to_file()
            out.write_tensors_to_file()
            out.close()


def _describe_language(out: Any, backbone: Path, sizes: Any, config: dict[str, Any]) -> None:
    import gguf
    from tokenizers import Tokenizer

    text, fields = sizes.text_config, config["text_config"]
    out.add_block_count(text.num_hidden_layers)
    out.add_context_length(fields["max_position_embeddings"])
    out.add_embedding_length(text.hidden_size)
    out.add_feed_forward_length(fields["intermediate_size"])
    out.add_head_count(text.num_attention_heads)
    out.add_head_count_kv(fields["num_key_value_heads"])
    out.add_rope_freq_base(text.rope_theta)
    out.add_layer_norm_rms_eps(text.rms_norm_eps)
    tokenizer = Tokenizer.from_file(str(backbone / "tokenizer.json"))
    numbers, marks = range(fields["vocab_size"]), tokenizer.get_added_tokens_decoder()
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([tokenizer.id_to_token(number) for number in numbers])
    out.add_token_types([gguf.TokenType.CONTROL if number in marks else gguf.TokenType.NORMAL for number in numbers])
    gguf.SpecialVocab(backbone, load_merges=True).add_to_gguf(out, quiet=True)


def _describe_vision(out: Any, backbone: Path, sizes: Any, config: dict[str, Any]) -> None:
    """With no `preproc_image_size`, llama.cpp makes one tile."""
    vision = sizes.vision_config
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type("idefics3")
    out.add_vision_image_size(vision.image_size)
    out.add_vision_patch_size(vision.patch_size)
    out.add_vision_embedding_length(vision.hidden_size)
    out.add_vision_feed_forward_length(config["vision_config"].get("intermediate_size", 3072))
    out.add_vision_block_count(vision.num_hidden_layers)
    out.add_vision_head_count(vision.num_attention_heads)
    out.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    out.add_vision_use_gelu(True)
    out.add_vision_projector_scale_factor(sizes.scale_factor)
    out.add_vision_projection_dim(sizes.text_config.hidden_size)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)


def run(job: Job, server: str, models: list[Path], started: float) -> Result:
    from raincap.model.sentences import tidy

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The cache is off, or a photo that is sent twice would be encoded once.
    options = f"--host 127.0.0.1 --port {port} --threads {job.threads} --parallel 1 --ctx-size 512 --cache-ram 0"
    command = [server, "-m", models[0], "--mmproj", models[1], *options.split(), "--offline", "--no-warmup"]
    command += ["--verbosity", "4"]  # for the build and its CPU features
    prompt_tokens = set()

    def caption(photo: Path) -> str:
        prompt = {
            "prompt_string": job.chat(_MARKER),  # llama.cpp puts the marks around the image.
            "multimodal_data": [base64.b64encode(photo.read_bytes()).decode()],
        }
        request = {"prompt": prompt, "n_predict": job.max_tokens, "temperature": 0, "cache_prompt": False}
        answer = _ask(port, "/completion", request)
        prompt_tokens.add(answer["tokens_evaluated"])
        return tidy(OPENING + answer["content"], cut_short=answer["stop_type"] == "limit")

    environment = os.environ | {"LLAMA_MEDIA_MARKER": _MARKER}
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            _wait(port, process)
            result = one_by_one(caption, job, started)
            result.memory = peak_gigabytes(process.pid)
            log.seek(0)
            result.note = f"{_build(log.read().decode(errors='replace'))} Its prompt had {max(prompt_tokens)} tokens."
        except OSError as error:
            log.seek(0)
            said = " ".join(log.read().decode(errors="replace").splitlines()[-3:])
            raise RaincapError(f"{error}. The end of its log: {said}") from None
        finally:
            process.kill()
    result.memory = result.memory or peak_gigabytes(process.pid)  # Without /proc, it is known only once it ends.
    return result


def _build(log: str) -> str:
    build, system = re.search(r"\bbuild(?:_info)?:? (.*)", log), re.search(r"system_info: .*", log)
    features = re.findall(r"([A-Z][A-Z0-9_]+) = 1", system.group()) if system else []
    words = f"Build {build[1] if build else 'unknown'}, with {', '.join(features) or 'unknown CPU features'}."
    if "SSE3" in features and "AVX2" not in features:
        words += " **This build does not use AVX2**, so it understates llama.cpp on a CPU that has it."
    return words


def _wait(port: int, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            _ask(port, "/health")
        except OSError:
            time.sleep(0.02)
        else:
            return
    raise OSError("llama-server did not start")


def _ask(port: int, path: str, request: dict[str, Any] | None = None) -> dict[str, Any]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST" if request else "GET", path, request and json.dumps(request))
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"llama-server answered {response.status}: {response.read().decode()}")
        return json.load(response)
