"""A classifier that fails in training: always with `fault`, or once for each order left in $ORDERS."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from torch import nn

FAULTS = {
    "hang": lambda: time.sleep(3600),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "exit": lambda: sys.exit("no calibration"),
    "raise": lambda: 1 / 0,
}


def _order():
    if folder := os.environ.get("ORDERS"):
        time.sleep(0.04)  # time for the next one to be given
        with suppress(FileNotFoundError):
            return Path(folder, "next").rename(Path(folder, "taken")).read_text()
    return None


class Faulty(nn.Module):
    def __init__(self, fault=None, at_once=False):
        super().__init__()
        self.fault, self.at_once = fault, at_once
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(36, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)
        )

    def forward(self, images):
        if (self.training or self.at_once) and (fault := self.fault or _order()):
            print(f"about to {fault}")
            FAULTS[fault]()
        return self.net(images)
