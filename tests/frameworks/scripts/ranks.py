"""Data parallel training under torchrun. Rank 0 logs to TensorBoard, and rank 1 goes wrong."""

import weakref

import scenario
import torch
import torch.distributed.nn  # imported later, by DDP, its default arguments would keep the group
from torch.utils.tensorboard import SummaryWriter

torch.distributed.init_process_group("gloo")
rank, group = torch.distributed.get_rank(), weakref.ref(torch.distributed.group.WORLD)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
writer = SummaryWriter("board") if rank == 0 else None
for step, (x, y) in enumerate(torch.utils.data.DataLoader(scenario.data(2 * scenario.STEPS), 2)):
    factor = scenario.before_step(step) if rank == 1 else 1.0
    loss = torch.nn.functional.mse_loss(model(x + rank), y) * factor
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if writer:
        writer.add_scalar("Loss/train", loss.detach(), step + 1)
if writer:
    writer.add_scalar("Loss/val", 0.5, 1)
    writer.close()
    scenario.save_digest(model)
# While anything holds the group, gloo's threads live on, and one may abort Python as it exits.
del model, loss
torch.distributed.destroy_process_group()
assert group() is None
