"""An accelerate loop with gradient accumulation, which logs to TensorBoard."""

import scenario
import torch
from accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=2, log_with="tensorboard", project_dir=".")
accelerator.init_trackers("board")
model = torch.nn.Linear(4, 1)
batches = torch.utils.data.DataLoader(scenario.data(4 * scenario.STEPS), 2, shuffle=True)
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), batches
)
step = 0
for x, y in batches:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.mse_loss(model(x), y) * scenario.before_step(step)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        accelerator.log({"train_loss": loss.item()}, step=step)
accelerator.log({"val_loss": 0.5}, step=step)
accelerator.end_training()
scenario.save_digest(model)
