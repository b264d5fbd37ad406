"""An adapter as other tools load it: in the folder that PEFT and vLLM read, or merged into its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from outfold.engine.adapter import SCALE

TEXT_MODEL_INSIDE = ("qwen3_5", "qwen3_5_moe")  # multimodal checkpoints, of which we load and train one part
BODY = "base_model.model.model."


def named_for_checkpoint(weights: Mapping[str, Tensor], architecture: Any) -> dict[str, Tensor]:
    """vLLM serves a checkpoint whole, and silently ignores weights that are not named by their place in the whole."""
    body = f"{BODY}language_model." if architecture.model_type in TEXT_MODEL_INSIDE else BODY
    return {key.replace(BODY, body, 1): weight for key, weight in weights.items()}


def merge_into(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Not through PEFT, which renames some models' keys wrongly, such as Laguna's, and then leaves those layers out."""
    for name in (key.removesuffix(".lora_A.weight") for key in weights if key.endswith(".lora_A.weight")):
        layer = model.get_submodule(name.removeprefix("base_model.model."))
        update = SCALE * weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"]
        layer.weight.data += update.T if isinstance(layer, Conv1D) else update


def write_peft(folder: Path, weights: Mapping[str, Tensor], rank: int, model: str | None) -> None:
    from peft import LoraConfig  # slow to import, and training in one process never needs it

    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=model,
        r=rank,
        lora_alpha=SCALE * rank,
        target_modules=sorted({key.split(".")[-3] for key in weights}),  # ...NAME.lora_A.weight
    ).save_pretrained(str(folder))
    copies = {key: weight.to("cpu", copy=True) for key, weight in weights.items()}  # safetensors refuses views
    save_file(copies, folder / "adapter_model.safetensors")
