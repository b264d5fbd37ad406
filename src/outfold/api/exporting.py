"""Write a solver out for other tools: as a PEFT adapter, or merged into its model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

from outfold.engine.adapter import SCALE
from outfold.engine.loading import fingerprint, load
from outfold.errors import UserError, require_empty
from outfold.runs import BASE, Run
from outfold.runs.opening import require_same_input


def export(run: str | Path, out: str | Path, *, merge: bool = False, at: str | None = None) -> dict[str, Any]:
    opened, target = Run(Path(run)), Path(out)
    name = opened.checkpoint(at)
    if name == BASE:
        raise UserError("The base model has no adapter to export.")
    require_empty(target)
    try:
        target.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=target) as scratch:
            written = _write_adapter(opened, name, Path(scratch) / "adapter")
            if merge:
                written = _write_merged(opened, written, Path(scratch) / "merged")
            for path in written.iterdir():
                path.rename(target / path.name)
    except OSError as error:
        raise UserError(f"Cannot export to {out}: {error}") from error
    return {"out": str(out), "at": name, "merged": merge, "model": opened.config.model}


def _write_adapter(run: Run, name: str, folder: Path) -> Path:
    with safe_open(run.checkpoint_path(name), "pt") as file:
        keys = file.keys()
    rank = run.config.engine.lora_rank
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=run.config.model,
        r=rank,
        lora_alpha=SCALE * rank,
        target_modules=sorted({key.split(".")[-3] for key in keys}),  # ...NAME.lora_A.weight
    ).save_pretrained(str(folder))
    shutil.copyfile(run.checkpoint_path(name), folder / "adapter_model.safetensors")
    return folder


def _write_merged(run: Run, adapter: Path, folder: Path) -> Path:
    """In float32: rounding the sum to 16 bits would lose much of a small update."""
    name = run.config.model or ""
    model = load(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32, use_safetensors=True)
    require_same_input(run, "model", fingerprint(model))
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(folder)
    load(AutoTokenizer.from_pretrained, name).save_pretrained(folder)
    return folder
