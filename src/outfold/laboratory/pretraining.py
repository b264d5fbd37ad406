"""Pretrains the lab's model on worlds that no study uses: `python -m outfold.laboratory.pretraining FOLDER`.

Every example is right. The model errs because it is small and training stops early. It sees far fewer searching
solvers than proposers, which leaves the loop something to teach it. It first learns to read from drills, as a whole
episode has only one token that needs reading.
"""

import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from outfold.agents.episode import Action, Propose, Solve, Task
from outfold.agents.rollout import Agent
from outfold.engine.engine import Engine
from outfold.engine.trace import Pick, Trace
from outfold.laboratory.setting import lab_config
from outfold.laboratory.world import LINK, NAMES, OPENERS, VALUES, WITNESSES, Dials, World, make_worlds
from outfold.retrieval import Index

STEPS, BATCH, WORLD_EXAMPLES = 1600, 32, 1024
MATRIX_RATE, OTHER_RATE = 0.006, 0.005
DRILL_SHARE, LATER_DRILLS = 0.5, 8  # of the steps, which hold drills alone; and drills in each later batch
ROLES = {"propose": 6, "read": 3, "search": 1}
CONTROLS = ["<pad>", "<end>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
)


def make_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each word of the world. All other text, most of the instructions included, is passed over."""
    tags = [f"<{slash}{tag}>" for tag in ("search", "information", "question", "answer") for slash in ("", "/")]
    words = [*NAMES, *WITNESSES, *VALUES, *sum(VALUES.values(), ()), LINK, *sum(OPENERS, ()), "Question", "1", "2"]
    vocabulary = {token: number for number, token in enumerate([*CONTROLS, *tags, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    known = "|".join([*map(re.escape, tags), rf"\b(?:{'|'.join(words)})\b"])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(known), "removed", invert=True)
    tokenizer.add_special_tokens(CONTROLS)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def example(world: World, random: Random) -> tuple[Task, list[Action]]:
    """A task, and the right way to do it."""
    sheet, (role,) = random.choice(world.passages), random.choices(list(ROLES), list(ROLES.values()))
    person, hops = sheet.title, random.choices((1, 2), (4, 3))[0]
    path = random.choice(world.paths(person, hops) or world.paths(person, 1))
    question = world.question(person, path, random)
    answer, partner = question.answers[0], world.facts.get((person, LINK))
    second_hop = [Action(query=f"{partner}")] * (len(path) - 1)
    if role == "propose":
        return Propose(sheet, hops), [*second_hop, Action(question=question.text, answer=answer)]
    if role == "search":
        return Solve(question.text), [Action(query=person), *second_hop, Action(answer=answer)]
    partners = [passage for passage in world.passages if passage.source == partner] * (len(path) - 1)
    others = random.sample(world.passages, len(path) - 1)
    return Solve(question.text, (sheet, *partners, *others)), [Action(answer=answer)]


def worlds(random: Random) -> Iterator[World]:
    while True:
        dials = Dials(sources=128, copies=random.choice((0, 0, 0.5)), links=random.choice((1, 1, 0.7)))
        yield make_worlds(dials, "pretraining", random.random())[0]


def drills(tokenizer: PreTrainedTokenizerFast, random: Random) -> Iterator[Trace]:
    """One or two sheets, and then each of their facts asked and answered."""
    for world in worlds(random):
        for _ in range(len(world.passages)):
            sheets = random.sample(world.passages, random.choice((1, 1, 2)))
            facts = [(sheet.title, *path) for sheet in sheets for path in world.paths(sheet.title, 1)]
            asked = [f"{a} {b} </question><answer> {world.facts[a, b]}" for a, b in random.sample(facts, len(facts))]
            ids = tokenizer.encode(" ".join([*(f"{sheet.title} {sheet.text}" for sheet in sheets), *asked]))
            # Predicting a name that has just been seen teaches copying, without which no partner is ever learned.
            subject = [at for at, token in enumerate(ids) if at and token == ids[0]][:2]
            answers = range(len(ids) - 1, len(ids) - 5 * len(facts), -5)
            yield Trace(ids, [Pick(at, None, 0.0) for at in (*subject, *answers)])


def episodes(engine: Engine, random: Random) -> Iterator[Trace]:
    """Those of the real episode loop, searching a real index."""
    config = lab_config()
    for world in worlds(random):
        with TemporaryDirectory(prefix="outfold-") as scratch:
            index = Index.build(world.passages, Path(scratch) / "index")
            agent = Agent(engine, index, config.agent, config.proposer)
            shown = [agent.demonstrate(*example(world, random), index) for _ in range(WORLD_EXAMPLES)]
        yield from (episode.trace for episode in shown if episode is not None)


def backward(model: LlamaForCausalLM, traces: list[Trace]) -> float:
    """The mean loss on the tokens that the agent wrote. Short and long traces go apart, to save padding."""
    traces, loss = sorted(traces, key=lambda trace: len(trace.ids)), 0.0
    picks, half = sum(len(trace.picks) for trace in traces), len(traces) // 2
    for part in (traces[:half], traces[half:]):
        ids = pad_sequence([torch.tensor(trace.ids) for trace in part], batch_first=True)
        written = torch.zeros_like(ids, dtype=torch.bool)
        for row, trace in enumerate(part):
            written[row, [pick.position for pick in trace.picks]] = True
        hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state
        logits = model.lm_head(hidden[written.roll(-1, 1)])
        (share := torch.nn.functional.cross_entropy(logits, ids[written], reduction="sum") / picks).backward()
        loss += share.item()
    return loss


def pretrain(folder: Path, steps: int = STEPS) -> None:
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    model = LlamaForCausalLM(
        LlamaConfig.from_dict(sizes | tokens | {"tie_word_embeddings": True, "initializer_range": 0.04})
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    drilled, played = drills(tokenizer, Random(0)), episodes(Engine(str(folder), lab_config().engine), Random(1))
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if all(weight is not matrix for matrix in matrices)]
    optimisers = {  # with Adam alone, it takes several times as long to learn to look a fact up
        torch.optim.Muon(matrices, weight_decay=0.01): MATRIX_RATE,
        torch.optim.AdamW(others, betas=(0.9, 0.98), fused=True): OTHER_RATE,
    }
    for step in range(steps):
        count = BATCH if step < DRILL_SHARE * steps else LATER_DRILLS
        loss = backward(model, [*islice(drilled, count), *islice(played, BATCH - count)])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, rate in optimisers.items():
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 30, 1, 3 - 3 * step / steps)
            optimiser.step()
            optimiser.zero_grad()
        if step % 50 == 0:
            print(f"step {step} of {steps}: loss {loss:.3f}", file=sys.stderr)
    model.save_pretrained(folder)


if __name__ == "__main__":
    pretrain(Path(sys.argv[1]))
