"""Choose and set up the CPU or GPU on which a worker trains."""

import ctypes
import gc
import os
import platform
import resource
import sys

import torch

from tune_sr.data.loading.batches import CPU
from tune_sr.errors import InputError
from tune_sr.spec.settings import Resources
from tune_sr.spec.training import Training


def claim(resources: Resources) -> torch.device:
    """Set this process up as a worker. CUDA is not touched unless a GPU was granted."""
    torch.set_num_threads(max(1, int(resources.cpus)))  # an inherited OMP_NUM_THREADS must not decide
    torch.set_flush_denormal(True)  # the moments of pruned weights decay into denormals, which are slow
    _keep_freed_memory()
    if not resources.gpus:
        return CPU
    if not torch.cuda.is_available():
        raise InputError(
            "resources.gpus is set, but this node's torch finds no GPU. Install a CUDA build, or use 0."
        )
    return torch.device("cuda", torch.cuda.current_device())  # the first that Ray shows, unless one was set


def begin_on(device: torch.device, training: Training) -> None:
    """Set a trial's GPU precision. By default, torch uses TF32 for convolutions but not for products."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = training.precision == "tf32"
        torch.cuda.reset_peak_memory_stats(device)


def release_memory() -> bool:
    """Free a failed trial's GPU memory. Return False if CUDA is broken, as after a device-side assert."""
    if torch.cuda.is_initialized():
        gc.collect()  # a traceback's cycles hold the trial's tensors
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 128 * 2**20)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        name, peak = torch.cuda.get_device_name(device), torch.cuda.max_memory_allocated(device)
    else:
        name = f"cpu ({torch.get_num_threads()} threads)"
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"device {name}, peak memory {peak / 2**20:,.0f} MB, process {os.getpid()}"
