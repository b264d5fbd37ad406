"""Two rounds of CrossFit with TRL's GRPOTrainer doing all the training, and then the audit. It runs on a CPU.

The model and documents are the lab's, so the truth is known. Usage: python examples/trl_crossfit.py NEW_FOLDER [STEPS]
"""

import copy
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

import outfold
from outfold.agents.episode import Propose, Solve
from outfold.agents.free import parse_action
from outfold.agents.prompts import instruction
from outfold.integrations import CrossFit, proposer_reward
from outfold.laboratory.setting import MODEL
from outfold.laboratory.world import Dials, make_worlds

PROPOSAL_TOKENS, ANSWER_TOKENS = 9, 3
out, steps = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 4
out.mkdir(parents=True)
set_seed(0)
world, _ = make_worlds(Dials(links=0), 0)
sheets = {sheet.source: sheet for sheet in world.passages}
tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<pad>", padding_side="left")
scorers = {"base": AutoModelForCausalLM.from_pretrained(MODEL)}
proposer = copy.deepcopy(scorers["base"])


def prompt(task, sheet, question=""):
    shown = f"<information>{sheet.title} {sheet.text}</information>" + f" Question: {question}" * bool(question)
    return [{"role": "user", "content": instruction(task, guided=False) + shown}]


def solving(question):
    """The simplest search: the sheet of the person that the question names."""
    sheet = next((sheets[word] for word in question.split() if word in sheets), world.passages[0])
    return prompt(Solve(question, (sheet,)), sheet, question)


def write(model, prompts, tokens, proposing):
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=tokens)[
        :, inputs["input_ids"].shape[1] :
    ]
    return [parse_action(text, proposing=proposing) for text in tokenizer.batch_decode(written)]


def respond(scorer, questions):
    actions = write(scorers[scorer], [solving(q) for q in questions for _ in range(5)], ANSWER_TOKENS, False)
    return [[action.answer or "" for action in actions[start : start + 5]] for start in range(0, len(actions), 5)]


def matches_label(completions, label, **_):
    answers = [parse_action(completion[-1]["content"], proposing=False).answer for completion in completions]
    return [float(answer == wanted) for answer, wanted in zip(answers, label, strict=True)]


def train(model, rows, reward, tokens):
    settings = GRPOConfig(
        str(out / "trl"),
        max_steps=steps,
        per_device_train_batch_size=80,
        num_generations=5,
        max_completion_length=tokens,
        learning_rate=2e-4,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(model, reward, settings, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return model


crossfit = CrossFit.from_texts({source: sheet.text for source, sheet in sheets.items()}, log=out / "log.jsonl")
seeds = [{"prompt": prompt(Propose(s, 1), s), "source": s.source, "evidence": s.text} for s in world.passages] * 4

train(proposer, seeds, proposer_reward(crossfit, respond, round=1, truth=world.truth), PROPOSAL_TOKENS)
written = write(proposer, [seed["prompt"] for seed in seeds], PROPOSAL_TOKENS, True)
questions = [
    {"prompt": solving(action.question), "label": action.answer, "source": seed["source"]}
    for seed, action in zip(seeds, written, strict=True)
    if action.question
]
for fold, rows in enumerate(crossfit.by_fold(questions, lambda row: row["source"])):
    scorers[f"fold-{fold}"] = train(copy.deepcopy(scorers["base"]), rows, matches_label, ANSWER_TOKENS)
    crossfit.trained(fold, f"fold-{fold}", [row["source"] for row in rows])
train(proposer, seeds, proposer_reward(crossfit, respond, round=2, truth=world.truth), PROPOSAL_TOKENS)

proposer.save_pretrained(out / "proposer")
for found in outfold.audit(out / "log.jsonl", judge="gold")["rounds"]:
    print(f"Round {found['round']}: false agreement {found['false_agreement']:.1%} of {found['pairs']} pairs")
