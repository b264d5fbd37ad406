"""torchrun listens on every interface, so each job runs in a network namespace of its own."""

import json
import shlex
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from safetensors.numpy import load_file
from support.tiny import FULL_TUNING, SETTINGS, read_log

import outfold
from outfold.runs import Run, is_run

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
pytestmark = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode != 0,
    reason="network namespaces are not available",
)


def launch(corpus, model, out, *options, settings=SETTINGS):
    changes = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    train = ["-m", "outfold", "train", corpus, "--model", model, "--out", out, "--json", *changes]
    return [sys.executable, "-m", "torch.distributed.run", *options, *map(str, train)]


def start(command):
    return subprocess.Popen([*ISOLATED, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def torchrun(corpus, model, out):
    return start(["env", "GLOO_SOCKET_IFNAME=lo", *launch(corpus, model, out, "--nproc-per-node", "2")])


def on_two_hosts(corpus, model, out, settings):
    """Each host is a network namespace, and a veth pair is the cable between them."""

    def host(rank):
        node = ["--nnodes", "2", "--node-rank", str(rank), "--master-addr", "10.9.0.1", "--master-port", "29500"]
        return (
            f"ip addr add 10.9.0.{rank + 1}/24 dev wire{rank} && ip link set wire{rank} up && ip link set lo up && "
            f"GLOO_SOCKET_IFNAME=wire{rank} {shlex.join(launch(corpus, model, out, *node, settings=settings))}"
        )

    second = f"ip link add wire1 type veth peer name wire0 netns $PPID && {host(1)}"
    first = f"until ip link show wire0 >/dev/null 2>&1; do sleep 0.05; done; {host(0)}"
    return start(["sh", "-c", f"unshare --net sh -c {shlex.quote(second)} >&2 & {first} && wait $!"])


def assert_same_training(run, reference):
    """Sums taken in another order round differently, and Adam magnifies that where a gradient is near zero."""
    for log, key in (("episodes.jsonl", "responses"), ("proposals.jsonl", "question")):
        assert [row[key] for row in read_log(run, log)] == [row[key] for row in read_log(reference, log)]
    for stage in ("warm", "proposer", "solver"):
        found, wanted = ([step["gradient_norm"] or 0 for step in Run(each).results(stage)] for each in (run, reference))
        assert found == pytest.approx(wanted, rel=1e-3)
    found, wanted = (load_file(Run(each).checkpoint_path(Run(reference).checkpoints[-1])) for each in (run, reference))
    assert max(abs(found[name] - wanted[name]).max() for name in wanted) < 1e-3


def test_two_ranks_train_as_one_does(tiny_corpus, tiny_model, tiny_run, tmp_path):
    out, errors = torchrun(tiny_corpus, tiny_model, tmp_path).communicate(timeout=300)
    assert json.loads(out)["checkpoints"][-1] == "round-2", errors
    assert_same_training(tmp_path, tiny_run)
    updates = [step["result"] for step in Run(tmp_path).steps.values() if "no_advantage" in step["result"]]
    assert {step["groups"] - step["no_advantage"] for step in updates} > {0, 1}  # live groups for no rank, one, or both
    by_rank = outfold.verify(tmp_path)["episodes_by_rank"]
    assert len(by_rank) == 2
    assert min(by_rank) > sum(by_rank) / 4


def test_two_hosts_that_shard_the_whole_model_train_as_one_process_does(tiny_corpus, tiny_model, full_run, tmp_path):
    job = on_two_hosts(tiny_corpus, tiny_model, tmp_path, SETTINGS | FULL_TUNING)
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == 0, errors
    assert_same_training(tmp_path, full_run)
    updates = Run(tmp_path).results("solver")
    assert {step["groups"] - step["no_advantage"] for step in updates} >= {0, 1}  # with 1, a rank makes an idle pass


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
