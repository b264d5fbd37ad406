"""Results as text for people. Each function takes what the library returned."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from outfold.progress import duration

Result = dict[str, Any]
METRICS = {"em": "EM", "f1": "F1", "cover_em": "Cover-EM"}
MEASURES = {
    "false_agreement": "False agreement",
    "lost_credit": "Lost credit",
    "agreement": "Agreement",
    "label_truth": "Label truth",
    "solver_truth": "Solver truth",
    "coverage": "Coverage",
}


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _share(value: float, interval: list[float] | None, sign: str = "") -> str:
    within = "" if interval is None else f" [{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]"
    return f"{100 * value:{sign}.1f}{within}"


def _gain(gain: Result) -> str:
    return _share(gain["difference"], gain["interval"], "+")


def _metrics(named: Sequence[tuple[str, Result]]) -> str:
    rows = [
        [
            name,
            str(figures["count"]),
            *(_share(figures[metric], figures["intervals"][metric]) for metric in METRICS),
            f"{figures['answer_words']:.1f}",
            "-" if figures["searches"] is None else f"{figures['searches']:.2f}",
        ]
        for name, figures in named
    ]
    return table([["", "Count", *(f"{name} %" for name in METRICS.values()), "Words", "Searches"], *rows])


def _comparisons(pairs: Sequence[Result]) -> list[str]:
    rows = [[f"{pair['to']} against {pair['from']}", *(_gain(pair[metric]) for metric in METRICS)] for pair in pairs]
    return [table([["Paired gain, points", *METRICS.values()], *rows])] if rows else []


def score(result: Result) -> str:
    return _metrics([("", result)]) + "\nBrackets hold 95% intervals."


def evaluation(result: Result) -> str:
    named = []
    for name, figures in result["checkpoints"].items():
        files = figures["files"]
        named += [(f"{name}  {file}", part) for file, part in files.items()] if len(files) > 1 else []
        named.append((f"{name}  mean" if len(files) > 1 else name, figures))
    note = f"Brackets hold 95% intervals. Decoding was {result['decoding']}."
    return "\n\n".join([_metrics(named), *_comparisons(result["comparisons"]), note])


def training(result: Result) -> str:
    parts = [f"Trained {result['run']} in {duration(result['seconds'])}."]
    if scores := result["questions"]:
        parts += [
            "On your questions:\n" + _metrics([*scores["checkpoints"].items()]),
            *_comparisons(scores["comparisons"]),
        ]
    if probe := result["probe"]:
        rows = [
            [name, str(f["count"]), _share(f["agreement"], f["interval"])] for name, f in probe["checkpoints"].items()
        ]
        gains = [
            f"{pair['to']} against {pair['from']}: {_gain(pair['agreement'])} points" for pair in probe["comparisons"]
        ]
        heading = "On a probe that it never trained on. The labels are the model's own, so this is not accuracy:"
        parts.append("\n".join([heading, table([["", "Count", "Agreement %"], *rows]), *gains]))
    else:
        parts.append("There is no probe: it is switched off, or no question could be set aside for it.")
    if not scores:
        parts.append("To measure accuracy, run `outfold eval` with --questions that you trust.")
    return "\n\n".join([*parts, "Brackets hold 95% intervals."] if scores or probe else parts)


def forecast(result: Result) -> str:
    sizes = " and ".join(map(str, result["fold_sizes"]))
    lines = [f"{result['sources']} sources in folds of {sizes}; {result['passages']} passages."]
    if result["admission_rate"] is not None:
        lines.append(f"{result['admission_rate']:.0%} of {sum(result['verdicts'].values())} proposals were admitted.")
    lines += [f"  {sample['question']}  ->  {sample['label']}  ({sample['source']})" for sample in result["samples"]]
    memory = f"{result['memory_bytes'] / 2**30:.1f} GiB"
    return "\n".join([*lines, f"Expect about {duration(result['seconds'])} and {memory} of memory. Nothing was saved."])


def answer(result: Result) -> str:
    lines = [result["answer"] or f"No answer ({result['stop'].replace('_', ' ')}).", ""]
    lines += [f"Searched: {query}" for query in result["searches"]]
    lines += [f"[{passage['source']}] {passage['text']}" for passage in result["passages"] if passage["cited"]]
    return "\n".join(lines).rstrip()


def verification(result: Result) -> str:
    lines = [f"{result['scores']} scores checked; {result['leaks']} came from a solver that had trained on the source."]
    lines += [f"  round {leak['round']}: {leak['solver']} scored {leak['source']}" for leak in result["examples"]]
    if result["leaks"] and result["method"] == "coupled":
        lines.append("The coupled method leaks by design. Use crossfit to prevent it.")
    if result["crossings"]:
        lines.append(f"In {result['crossings']} others, it had trained on a further document that the proposer read.")
    return "\n".join(lines)


def _cell(found: Result, name: str, sign: str = "") -> str:
    return "-" if found.get(name) is None else _share(found[name], found.get("intervals", {}).get(name), sign)


def _audit_table(heading: str, rounds: Sequence[Result], key: str = "round") -> list[str]:
    rows = [[str(found[key]), *(_cell(found, name) for name in MEASURES)] for found in rounds]
    return [f"{heading}, %:\n" + table([[key.capitalize(), *MEASURES.values()], *rows])] if rows else []


def _replay_table(arms: Result) -> list[str]:
    return _audit_table(
        "The same questions under each scorer", [{"scorer": name} | arms[name] for name in arms], "scorer"
    )


def replay(result: Result) -> str:
    note = f"{result['bank']} questions. Judge: {result['judge']}. Brackets hold 95% intervals."
    return "\n\n".join([*_replay_table(result["arms"]), note])


def study(result: Result) -> str:
    arms = result["arms"]
    rounds = [{"arm": f"{name} {found['round']}"} | found for name in arms for found in arms[name]["rounds"]]
    parts = _audit_table("Pairs that rewarded the proposer, by round", rounds, "arm")
    rows = [
        [
            name,
            _cell(arm, "heldout_em"),
            " ".join(f"{100 * found['em']:.1f}" for found in arm["heldout"]),
            *(_cell(arm["heldout"][-1], f"hops_{hops}") for hops in (1, 2)),
            *(_cell(arm, share) for share in ("admission_rate", "scored")),
            f"{arm['seconds']:.1f}",
        ]
        for name, arm in arms.items()
    ]
    heading = ["Arm", "Held-out EM %", "From base, by round", "1 hop", "2 hops", "Admitted %", "Scored %", "Seconds"]
    parts.append(table([heading, *rows]))
    names = {"false_agreement": "False agreement", "lost_credit": "Lost credit", "heldout_em": "Held-out EM"}
    rows = [[f"{p['to']} against {p['from']}", *(_cell(p, name, "+") for name in names)] for p in result["comparisons"]]
    parts += [table([["Paired, last round, points", *names.values()], *rows])] if rows else []
    parts += _replay_table(result.get("replay", {}))
    return "\n\n".join([*parts, f"Means over {len(result['seeds'])} seeds. Brackets hold 95% intervals."])


def audit(result: Result) -> str:
    parts = _audit_table("Pairs that rewarded the proposer", result["rounds"])
    if result["solver_training"]:
        parts += _audit_table("Pairs that trained the solver", result["solver_training"])
        parts += _audit_table("The paper's mean over all steps", result["mean_over_steps"])
    lines = []
    for found in result["rounds"]:
        spread, hops = (", ".join(f"{key}: {n}" for key, n in found[name].items()) for name in ("matches", "hops"))
        lines.append(
            f"Round {found['round']}: questions by matching responses {spread}" + f"; by hops {hops}" * bool(hops)
        )
    for found in result.get("admission", []):
        lines.append(
            f"Round {found['round']}: {found['rate']:.0%} admitted, {found['distinct_trigrams']:.0%} distinct triples"
        )
    if result.get("probe"):
        lines.append("Probe agreement: " + ", ".join(f"{p['at']} {p['agreement']:.0%}" for p in result["probe"]))
    for found in result.get("reviewed", []):
        share = "needs 2 or more" if found["interval"] is None else _share(found["false_agreement"], found["interval"])
        lines.append(f"Round {found['round']}: false agreement corrected by {found['reviewed']} reviews, %: {share}")
    if second := result.get("second_judge"):
        agreed = round((second["agreement"] or 0) * second["labels"])
        lines.append(f"The judges agree on {agreed} of the {second['labels']} labels that both resolved.")
    if result["failed"]:
        lines.append(f"The judge failed on {result['failed']} questions, which count as unresolved.")
    return "\n\n".join([*parts, "\n".join([*lines, f"Judge: {result['judge']}. Brackets hold 95% intervals."])])


def report(result: Result) -> str:
    return "\n".join([*(f"{run}: {verdict}" for run, verdict in result["verdicts"].items()), f"Wrote {result['out']}."])


def inspection(result: Result) -> str:
    counts = f"{result['sources']} sources, {result['passages']} passages, {result['questions']} questions."
    return "\n".join([counts, *(f"Skipped {item['path']}: {item['reason']}" for item in result["skipped"])])


def index(result: Result) -> str:
    return f"Indexed {result['passages']} passages from {result['sources']} sources in {result['index']}."


def hits(result: Sequence[Result]) -> str:
    found = (f"{hit['score']:.2f}  [{hit['source']}] {hit['title']}\n{hit['text']}" for hit in result)
    return "\n\n".join(found) or "No passage shares a word with the query."


def folds(result: Result) -> str:
    sizes = ", ".join(f"fold {fold}: {size}" for fold, size in sorted(Counter(result["folds"].values()).items()))
    lines = [f"{fold}  {source}" for source, fold in result["folds"].items()]
    groups, crossing, shown = result.get("groups", []), result.get("crossing", []), 20
    lines += [f"Kept together: {', '.join(group[:shown])}{', ...' * (len(group) > shown)}" for group in groups[:shown]]
    lines += [f"Linked across folds: {first} and {second}" for first, second in crossing[:shown]]
    if any(len(listed) > shown for listed in (groups, crossing, *groups)):
        lines.append("--json lists every group and every link that crosses.")
    lines.append(f"Sources in {sizes}.")
    if groups:
        lines.append(f"Groups that share text or a key: {len(groups)}, with {sum(map(len, groups))} sources.")
    if result.get("links"):
        lines.append(f"Links between sources that cross folds: {len(crossing)} of {result['links']}.")
    return "\n".join(lines)


def export(result: Result) -> str:
    kind = "merged into" if result["merged"] else "as a PEFT adapter for"
    return f"Wrote {result['at']} to {result['out']}, {kind} {result['model']}."
