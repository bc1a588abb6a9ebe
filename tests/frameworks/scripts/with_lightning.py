"""Lightning with its default bar and logger, for three epochs with a validation after each."""

import lightning
import scenario
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch) * scenario.before_step(self.global_step)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


model = Model()
train, validation = (torch.utils.data.DataLoader(scenario.data(rows), 2) for rows in (16, 4))
lightning.Trainer(max_epochs=3, accumulate_grad_batches=2).fit(model, train, validation)
scenario.save_digest(model)
