"""A step that trains a student to follow a frozen teacher, which is the dense winner of another run."""

from torch import nn
from torch.nn.functional import cross_entropy, kl_div

import tune_sr


class Distillation(nn.Module):
    def __init__(self, teacher, temperature, share=0.8):
        super().__init__()
        self.teacher = tune_sr.load(teacher).model(0).eval().requires_grad_(False)
        self.temperature, self.share = temperature, share

    def forward(self, model, batch):
        logits = model(batch.inputs)
        own, taught = (
            (one / self.temperature).log_softmax(1) for one in (logits, self.teacher(batch.inputs))
        )
        soft = kl_div(own, taught, reduction="batchmean", log_target=True) * self.temperature**2
        hard = cross_entropy(logits, batch.targets)
        return {"loss": self.share * soft + (1 - self.share) * hard, "soft": soft, "hard": hard}
