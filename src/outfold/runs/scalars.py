"""The numbers of every step, as TensorBoard scalars."""

import shutil
from collections import Counter
from importlib.util import find_spec

from outfold.config import flatten
from outfold.errors import UserError
from outfold.runs.journal import Journal
from outfold.runs.run import Row


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError('TensorBoard is not installed. Run `pip install ".[tensorboard]"` in the project.')


def write_scalars(journal: Journal) -> None:
    """Write the finished steps afresh, so that a resumed run has each once, and then follow the journal."""
    from torch.utils.tensorboard import SummaryWriter

    shutil.rmtree(journal.folder / "tensorboard", ignore_errors=True)
    writer, counts = SummaryWriter(str(journal.folder / "tensorboard")), Counter[str]()

    def write(step: Row) -> None:
        scored = step["result"].get("set", "").partition("-")[0]
        counts[stage := scored or step["stage"]] += 1
        numbers = {name: value for name, value in flatten(step["result"]) if isinstance(value, int | float)}
        if scored == "probe":  # its labels are the model's own
            numbers = {"agreement": numbers["em"]}
        for name, value in (numbers | {"seconds": step["seconds"]}).items():
            writer.add_scalar(f"{stage}/{name}", value, counts[stage])
        writer.flush()

    for step in journal.steps.values():
        write(step)
    journal.on_step = write
