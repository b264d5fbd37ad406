"""Tiny random models and a tiny corpus, so that whole runs take seconds and need no download."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

HANDBOOK = Path(__file__).parents[2] / "examples" / "handbook"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3.5's behaves: it drops earlier reasoning, and opens a thought, which it closes at once if thinking is off.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "tie_word_embeddings": True,
}
ARCHITECTURES = {
    "llama": SIZES,
    "qwen2": SIZES,
    "qwen3": SIZES,
    "smollm3": SIZES | {"no_rope_layer_interval": 2},
    "mistral": SIZES | {"sliding_window": 12},
    "gemma3_text": SIZES | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048, "initializer_range": 0.2},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": SIZES
    | {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
# So small that a random model answers right often enough to be trained.
SETTINGS = {
    "rounds": 2,
    "probe_questions": 2,
    "engine.dtype": "float32",
    "engine.lora_rank": 2,
    "agent.decoding": "guided",
    "agent.top_k": 1,
    "agent.turns": 2,
    "agent.turn_tokens": 6,  # a random model writes to the limit
    "warm.updates": 2,
    "warm.batch": 2,
    "proposer.updates": 1,
    "proposer.batch": 4,
    "proposer.hop_weights": [3, 1, 0, 0],
    "proposer.learning_rate": 0.01,
    "admission.questions": 10,
    "admission.batch": 8,
    "admission.candidates": 1,
    "admission.strict": False,
    "admission.readings": 0,
    "solver.updates": 2,
    "solver.batch": 4,
    "solver.learning_rate": 0.01,
    "solver.auxiliary_budget": 0.5,
}
FULL_TUNING = {
    "engine.tuning": "full",
    "rounds": 1,
    "solver.updates": 5,
    "solver.batch": 2,
    "proposer.learning_rate": 1e-4,
    "solver.learning_rate": 1e-4,
}


def make_tokenizer(template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    markup = (
        "<search></search><answer></answer><question></question><information></information> yes no user assistant\n"
    )
    tokenizer.train_from_iterator([markup * 40, *(path.read_text() for path in sorted(HANDBOOK.iterdir()))], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template)


def _with_long_memory(model):
    """A new Gated DeltaNet forgets nearly all at every token, which would hide a wrong state."""
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            weight.data -= 5
    return model


def make_model(folder, architecture="llama", template=TEMPLATE, seed=0, **changes):
    tokenizer = make_tokenizer(template)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **(ARCHITECTURES[architecture] | tokens | changes))
    _with_long_memory(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_multimodal_qwen(folder, **changes):
    """Qwen3.5 as it is published: a text model inside a checkpoint that also has a vision tower."""
    tokenizer = make_tokenizer(THINKING_TEMPLATE)
    text = ARCHITECTURES["qwen3_5_text"] | {"vocab_size": len(tokenizer), "eos_token_id": 0} | changes
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=text,
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "patch_size": 2},
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    torch.manual_seed(0)
    _with_long_memory(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_corpus(path):
    """Sixteen one-word documents, with ids that are easy to mishandle. "yes" can be guessed without finding it."""
    titled = zip("ABCDEFGHIJKLMNOP", ["and", "the", "yes", "the"] * 4, strict=True)
    rows = [{"id": f"a/b:{number}", "title": title, "text": text} for number, (title, text) in enumerate(titled)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_log(run, name):
    return [json.loads(line) for line in (Path(run) / name).read_text("utf-8").splitlines()]


def contents(run):
    """Everything that a run computed: weights and logs, without timings."""
    run = Path(run)
    files = {str(path.relative_to(run)): path.read_bytes() for path in run.glob("*/*.safetensors")}
    files |= {path.name: path.read_bytes() for path in run.glob("*.jsonl")}
    return files | {"steps.jsonl": [step | {"seconds": None} for step in read_log(run, "steps.jsonl")]}
