"""A LightningModule, as its author wrote it for Lightning's Trainer."""

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

BATCHES = {"train": [], "val": []}  # all that the modules have been given


class Tagger(lightning.LightningModule):
    def __init__(self, rate=0.05, schedule="plateau"):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(1)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.head = nn.Linear(8, 3)
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)

    def forward(self, images):
        return self.head(self.body(images))

    def training_step(self, batch, batch_idx):
        BATCHES["train"].append(batch)
        images, labels = batch
        hidden = self.body(images)
        activity = hidden.square().mean() * self.current_epoch / self.trainer.max_epochs
        loss = cross_entropy(self.head(hidden), labels) + activity
        self.log("train_loss", loss, prog_bar=True, on_step=False, on_epoch=True)
        terms = {"train/activity": activity, "index": float(batch_idx), "steps": float(self.global_step)}
        self.log_dict(terms, on_step=False, on_epoch=True)
        return {"loss": loss, "hidden": hidden.detach()}

    def validation_step(self, batch):
        BATCHES["val"].append(batch)
        logits = self(batch[0])
        self.area.update(logits, batch[1])
        self.log_dict({"val_loss": logits.square().mean(), "val_area": self.area})

    def test_step(self, batch):
        raise AssertionError("Trainer.fit does not call it either")

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "lr": 0.1}]
        optimizer = torch.optim.SGD(groups, self.hparams.rate, momentum=0.5, weight_decay=0.01)
        if self.hparams.schedule == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        steps = self.trainer.estimated_stepping_batches
        cycle = lr_scheduler.OneCycleLR(optimizer, [self.hparams.rate, 0.1], total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Hooked(Tagger):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_epoch_end(self):
        pass

    def optimizer_step(self, *arguments):
        pass
