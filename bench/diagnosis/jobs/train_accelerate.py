"""A training loop written with accelerate."""

from datetime import timedelta

import bugs
import common
import torch
from accelerate import Accelerator, InitProcessGroupKwargs  # type: ignore[import-untyped]


def train(rank: int) -> None:
    options = common.options()
    group = InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=options.timeout))
    accelerator = Accelerator(cpu=True, kwargs_handlers=[group])
    assert accelerator.num_processes == options.ranks
    model = common.network()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.01), common.loader(common.Samples(rank))
    )

    for batch in loader:
        bugs.reach("step", rank, batch)
        optimizer.zero_grad()
        accelerator.backward(common.loss_of(model, batch))
        optimizer.step()

    with torch.no_grad():
        for batch in loader:
            bugs.reach("evaluate", rank, batch)
            accelerator.reduce(common.loss_of(model, batch))

    bugs.reach("save", rank)
    accelerator.save_state("checkpoints")
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    common.run(train, common.local_rank())
