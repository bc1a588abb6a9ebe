"""Plain PyTorch that prints and logs nothing."""

import scenario
import torch

model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.utils.data.DataLoader(scenario.data(2 * scenario.STEPS), 2, shuffle=True)
for step, (x, y) in enumerate(batches):
    scenario.before_step(step)
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
scenario.save_digest(model)
