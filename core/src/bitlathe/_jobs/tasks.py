"""Score a checkpoint on tasks of lm-evaluation-harness, which is an extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitlathe._checkpoint.load import materialize
from bitlathe._checkpoint.verify import open_to_run
from bitlathe._engine.device import choose_device
from bitlathe._model.files import Access
from bitlathe._model.tokenizer import load_tokenizer
from bitlathe.errors import DataError


def run_tasks(
    checkpoint: str,
    tasks: Sequence[str],
    limit: int | None,
    device: str | None,
    access: Access,
) -> dict[str, dict[str, float]]:
    """Each task's metrics. A task is one of the harness's names, or a task file."""
    try:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise DataError('--tasks needs lm-evaluation-harness: pip install "lm-eval[hf]"') from None
    names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # indexing them all takes seconds
    for name in names:
        if name not in manager.all_tasks:
            raise DataError(f"{name} is neither a task file nor a task of lm-evaluation-harness.")
    opened = open_to_run(checkpoint, access)
    model = materialize(opened, choose_device(device))
    wrapped = HFLM(pretrained=model, tokenizer=load_tokenizer(opened.files))
    try:
        done: Any = simple_evaluate(
            wrapped, tasks=list(tasks), task_manager=manager, limit=limit, log_samples=False
        )
    except Exception as error:
        raise DataError(f"The tasks failed: {type(error).__name__}: {error}") from error
    return {
        task: {
            metric.removesuffix(",none"): float(value)
            for metric, value in metrics.items()
            if "," in metric and isinstance(value, int | float)
        }
        for task, metrics in done["results"].items()
    }
