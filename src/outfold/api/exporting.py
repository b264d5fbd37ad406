"""Write a solver out for other tools: as a PEFT adapter, or as a whole model."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, load_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from outfold.engine.loading import fingerprint, load, load_architecture
from outfold.engine.peft_files import merge_into, named_for_checkpoint, write_peft
from outfold.errors import UserError, require_empty
from outfold.runs import BASE, Run
from outfold.runs.opening import require_same_input


def export(run: str | Path, out: str | Path, *, merge: bool = False, at: str | None = None) -> dict[str, Any]:
    opened, target = Run(Path(run)), Path(out)
    name = opened.checkpoint(at)
    if name == BASE:
        raise UserError("The base model has no adapter to export.")
    require_empty(target)
    whole = opened.config.engine.tuning == "full"
    try:
        target.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=target) as scratch:
            (_write_model if merge or whole else _write_adapter)(opened, name, Path(scratch))
            for path in Path(scratch).iterdir():
                path.rename(target / path.name)
    except OSError as error:
        raise UserError(f"Cannot export to {out}: {error}") from error
    return {"out": str(out), "at": name, "merged": merge or whole, "model": opened.config.model}


def _write_adapter(run: Run, name: str, folder: Path) -> None:
    weights = load_file(run.checkpoint_path(name))
    # Where the names differ, PEFT's text model reads the first set and vLLM the second.
    weights |= named_for_checkpoint(weights, load_architecture(run.config.model or ""))
    write_peft(folder, weights, run.config.engine.lora_rank, run.config.model)


def _write_model(run: Run, checkpoint: str, folder: Path) -> None:
    """In float32: rounding the sum to 16 bits would lose much of a small update."""
    name = run.config.model or ""
    model = load(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32, use_safetensors=True)
    require_same_input(run, "model", fingerprint(model))
    if run.config.engine.tuning == "lora":
        merge_into(model, load_file(run.checkpoint_path(checkpoint)))
    else:
        load_model(model, run.checkpoint_path(checkpoint))
    model.save_pretrained(folder)
    load(AutoTokenizer.from_pretrained, name).save_pretrained(folder)
