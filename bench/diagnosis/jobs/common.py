"""The flags, data, model and error handling that the training scripts share."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import bugs
import torch
import torch.distributed as dist
import waits  # noqa: F401  (it adds its bugs)
from torch.distributed.elastic.multiprocessing.errors import record

FEATURES, CLASSES, BATCH, STEPS = 256, 4, 2, 4


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--timeout", type=int, required=True, help="of the process group")
    parser.add_argument("--workers", choices=["fork", "spawn", "forkserver"])
    parser.add_argument("--on-error", choices=["destroy", "log", "record"])
    return parser.parse_args()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


class Samples:
    def __init__(self, rank: int) -> None:
        self.rank = rank

    def __len__(self) -> int:
        nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
        return BATCH * STEPS * int(options().ranks) * nodes

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {"features": torch.randn(FEATURES), "labels": torch.tensor(index % CLASSES)}
        bugs.reach("sample", self.rank, sample)
        return sample


def loader(samples: Samples, sampler: Any = None) -> Any:
    method = options().workers
    return torch.utils.data.DataLoader(
        samples,
        BATCH,
        sampler=sampler,
        num_workers=1 if method else 0,
        multiprocessing_context=method,
        persistent_workers=bool(method),
    )


def network() -> Any:
    layers = torch.nn.Linear(FEATURES, 256), torch.nn.ReLU(), torch.nn.Linear(256, CLASSES)
    return torch.nn.Sequential(*layers)


def loss_of(model: Any, batch: dict[str, Any]) -> Any:
    return torch.nn.functional.cross_entropy(model(batch["features"]), batch["labels"])


def run(train: Callable[[int], None], rank: int) -> None:
    """Calls train() inside one of the wrappers that people put around it."""
    bugs.reach("start", rank)
    match options().on_error:
        case "destroy":
            try:
                train(rank)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()
        case "log":
            try:
                train(rank)
            except Exception:
                logging.exception("training failed")
                sys.exit(1)
        case "record":
            record(train)(rank)
        case _:
            train(rank)
    bugs.reach("exit", rank)
