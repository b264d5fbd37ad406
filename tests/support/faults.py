"""Trains in a child process that meets a fault at a seeded point."""

import multiprocessing
import os
import resource
import signal
import sys
import threading
from random import Random

import torch

import outfold
from outfold.runs import journal, opening

FAULTS = ("SIGKILL", "SIGINT", "SIGTERM", "torn write", "after a write", "full disk")
WRITE = journal.write_durably


def _on_write(number, action):
    """Run `action` in place of the write with this number."""
    calls = iter(range(10**9))

    def write(path, data, mode="wb"):
        (action if next(calls) == number else WRITE)(path, data, mode)

    journal.write_durably = opening.write_durably = write


def _plant(fault, write, random):
    def torn(path, data, mode):
        WRITE(path, data[: random.randrange(len(data) + 1) if fault == "torn write" else None], mode)
        os.kill(os.getpid(), signal.SIGKILL)

    def full(path, data, mode):
        held = path.stat().st_size if path.exists() and mode == "ab" else 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (held + random.randrange(max(len(data), 1)), resource.RLIM_INFINITY))
        WRITE(path, data, mode)

    def soon(path, data, mode):
        threading.Timer(random.uniform(0, 0.03), os.kill, (os.getpid(), getattr(signal, fault))).start()
        WRITE(path, data, mode)

    _on_write(write, soon if fault.startswith("SIG") else full if fault == "full disk" else torn)


def _child(arguments, fault, write, seed):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell leaves it ignored
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if fault is not None:
        _plant(fault, write, Random(seed))
    outfold.train(**arguments)


def train_in_child(arguments, fault=None, write=0, seed=0):
    """The child's exit status. Children are forked from one process that has the imports done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["outfold.api.training", "transformers.models.llama.modeling_llama"])
    child = context.Process(target=_child, args=(arguments, fault, write, seed))
    child.start()
    child.join()
    return child.exitcode
