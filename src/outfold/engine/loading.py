"""Chooses the device, precision and default model, and loads a model without running code from it."""

import hashlib
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from outfold.config import EngineSettings
from outfold.engine import tree
from outfold.engine.memory import keep_freed_memory
from outfold.engine.peft_files import TEXT_MODEL_INSIDE
from outfold.errors import UserError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3.5-4B"
GPU_MODEL_BYTES = 38 * 2**30  # 8 GiB of weights, and the activations of one long episode


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("engine.device is cuda, but PyTorch finds no CUDA device.")
    return torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(settings: EngineSettings, device: torch.device) -> torch.dtype:
    """bfloat16 only where the hardware multiplies it natively: emulated, it is slower than float32."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def default_model(settings: EngineSettings) -> str:
    device = choose_device(settings)
    fits = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= GPU_MODEL_BYTES
    return GPU_MODEL if fits else SMALL_MODEL


def load(loader: Callable[..., Any], name: str, **options: Any) -> Any:
    """Call a `from_pretrained`, turning its failure into a message."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers.utils.logging.disable_progress_bar()
    try:
        return loader(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot load the model {name!r}: {reason}\n"
            "Give the name of a transformers model on the Hugging Face Hub, or a folder that holds one."
        ) from error


def load_weights(kind: Any, name: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """A model of this kind. Missing weights are refused, unless their names start with one of `unused`."""
    model, report = load(kind.from_pretrained, name, use_safetensors=True, output_loading_info=True, **options)
    # transformers draws them at random, and only warns.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise UserError(
            f"The checkpoint of {name!r} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        )
    return model


def load_architecture(name: str) -> Any:
    """The model's configuration. It is quick to fetch, so a wrong name is caught before any long work."""
    config = load(AutoConfig.from_pretrained, name)
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"{name!r} is a {config.model_type} model, not a causal language model.")
    return config


def avoid_cudnn_attention() -> None:
    """It builds a plan for every new shape, and hardly two of our passes have the same."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def load_model(name: str, settings: EngineSettings) -> tuple[Any, Any]:
    """A frozen causal language model on its device, and its tokenizer."""
    device = choose_device(settings)
    config = load_architecture(name)
    config = config.text_config if config.model_type in TEXT_MODEL_INSIDE else config
    # These kinds of rotary embedding change with the longest position in a pass, which packing would alter.
    rope = str(getattr(config, "rope_parameters", ""))
    packs = config.model_type in tree.ARCHITECTURES and "dynamic" not in rope and "longrope" not in rope
    attention = tree.ATTENTION if packs else None
    model = load_weights(
        AutoModelForCausalLM, name, dtype=choose_dtype(settings, device), attn_implementation=attention
    )
    if device.type == "cpu":
        keep_freed_memory()
    else:
        avoid_cudnn_attention()
    return model.to(device).eval().requires_grad_(False), load(AutoTokenizer.from_pretrained, name)


def fingerprint(model: Any) -> str:
    """A hash of a sample of every weight, which is the same in either precision and wherever the files lie."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 256)]
        digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()
