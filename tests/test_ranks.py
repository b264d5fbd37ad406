"""torchrun listens on every interface, so each job runs in a network namespace of its own."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from safetensors.numpy import load_file
from support.tiny import SETTINGS, read_log

import outfold
from outfold.runs import Run, is_run

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
pytestmark = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode != 0,
    reason="network namespaces are not available",
)


def torchrun(corpus, model, out):
    settings = [part for key, value in SETTINGS.items() for part in ("--set", f"{key}={value}")]
    launch = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    train = ["-m", "outfold", "train", corpus, "--model", model, "--out", out, "--json", *settings]
    return subprocess.Popen([*ISOLATED, *launch, *train], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_same_training(run, reference):
    """Sums taken in another order round differently, and Adam magnifies that where a gradient is near zero."""
    for log, key in (("episodes.jsonl", "responses"), ("proposals.jsonl", "question")):
        assert [row[key] for row in read_log(run, log)] == [row[key] for row in read_log(reference, log)]
    for stage in ("warm", "proposer", "solver"):
        found, wanted = ([step["gradient_norm"] or 0 for step in Run(each).results(stage)] for each in (run, reference))
        assert found == pytest.approx(wanted, rel=1e-3)
    found, wanted = (load_file(Run(each).checkpoint_path("round-2")) for each in (run, reference))
    assert max(abs(found[name] - wanted[name]).max() for name in wanted) < 1e-3


def test_two_ranks_train_as_one_does(tiny_corpus, tiny_model, tiny_run, tmp_path):
    out, errors = torchrun(tiny_corpus, tiny_model, tmp_path).communicate(timeout=300)
    assert json.loads(out)["checkpoints"][-1] == "round-2", errors
    assert_same_training(tmp_path, tiny_run)
    updates = [step["result"] for step in Run(tmp_path).steps.values() if "no_advantage" in step["result"]]
    assert any(step["groups"] - step["no_advantage"] == 1 for step in updates)  # so one rank had no live group
    by_rank = outfold.verify(tmp_path)["episodes_by_rank"]
    assert len(by_rank) == 2
    assert min(by_rank) > sum(by_rank) / 4


def test_a_killed_rank_ends_the_job_and_one_process_resumes_it(train_tiny, tiny_corpus, tiny_model, tiny_run, tmp_path):
    job = torchrun(tiny_corpus, tiny_model, tmp_path)
    while job.poll() is None and not (is_run(tmp_path) and Run(tmp_path).results("proposer")):
        time.sleep(0.01)
    next(child for child in psutil.Process(job.pid).children() if child.environ()["RANK"] == "1").kill()
    job.communicate(timeout=120)
    assert job.returncode != 0
    assert "round-2" not in Run(tmp_path).checkpoints
    train_tiny(tmp_path)
    assert_same_training(tmp_path, tiny_run)
