"""Warning of code that launches its own processes, when it runs on several ranks at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..patches import Torch
from ..runtime import stdio


def install(count_copies: Callable[[], int], on_one_rank: str) -> None:
    """It is no refusal, as a rank may start helpers. `on_one_rank` is the line to suggest."""
    import torch.distributed as dist

    def wrap(start: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            count = inspect.signature(start).bind(*arguments, **options).arguments.get("nprocs", 1)
            if count > 1 and count_copies() > 1 and not dist.is_initialized():
                stdio.warn(
                    f"each of {count_copies()} ranks is starting {count} processes of its own. "
                    f"Code that is its own launcher should run once, with `{on_one_rank}`."
                )
            return start(*arguments, **options)

        return wrapper

    Torch.START_PROCESSES.wrap(wrap, also_in="torch.multiprocessing")
