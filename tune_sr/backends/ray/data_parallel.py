"""Train one trial on several workers, joined by torch.distributed."""

import os
import re
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import ray

from tune_sr.backends.ray.context import Context, node_name
from tune_sr.backends.ray.recorder import Recorder, Whereabouts
from tune_sr.store.records import Status
from tune_sr.training.job import Job, Report

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PEER_GONE = re.compile(
    r"gloo.*(Connection|Timed out|Read error)|^Dist(Backend|Network|Store)Error", re.DOTALL
)


class Gpus(NamedTuple):
    visible: list[str]
    own: int  # an index into `visible`


def shared_gpus(members: list[tuple[str, list[str]]]) -> list[Gpus]:
    """Let the members on a node see each other's GPUs, which NCCL needs to connect them directly."""
    found = []
    for node, own in members:
        visible = sorted({gpu for other, gpus in members if other == node for gpu in gpus})
        found.append(Gpus(visible, visible.index(own[0])))
    return found


class _Member:
    def __init__(self, context: Context) -> None:
        self._context, self._address = context, ray.util.get_node_ip_address()
        self._recorder = Recorder(context.scratch)

    def place(self) -> tuple[Whereabouts, list[str]]:
        """Return where this member runs, and the GPUs that Ray has given it."""
        return self._recorder.whereabouts, os.environ.get(_VISIBLE, "").split(",")

    def listen(self) -> tuple[str, int]:
        """Open the rendezvous socket, on this node's Ray address only."""
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._socket = socket.create_server((self._address, 0), family=family)
        return self._address, self._socket.getsockname()[1]

    def join(self, host: str, port: int, rank: int, gpus: Gpus) -> None:
        import torch
        from torch import distributed

        from tune_sr.training.parallel import ProcessGroup
        from tune_sr.training.worker import Worker

        resources = self._context.resources
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # a host name may resolve to loopback
        own = self._socket.detach() if rank == 0 else None
        # In torch 2.7, only the store without libuv takes a socket that is open already.
        meeting = (host, port, resources.workers, rank == 0, timedelta(minutes=5))
        store = distributed.TCPStore(*meeting, master_listen_fd=own, use_libuv=False)
        backend = "nccl" if resources.gpus >= 1 else "gloo"  # NCCL refuses two workers on one GPU
        if backend == "nccl":
            os.environ[_VISIBLE] = ",".join(gpus.visible)
            torch.cuda.set_device(gpus.own)
        distributed.init_process_group(backend, store=store, rank=rank, world_size=resources.workers)
        self._worker = Worker(
            *self._context.unpack(), ProcessGroup(rank, resources.workers), self._recorder.output
        )

    def advance(self, job: Job) -> Report:
        report = self._worker.advance(job)
        report.node = node_name()
        return report


class DataParallelWorkers:
    """Acts as one `Worker`, whose members are actors in the trial's placement group."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._members: list[Any] = []
        self._whereabouts: list[Whereabouts] = []

    def whereabouts(self) -> list[Whereabouts]:
        """Return where the members run, and start them if needed. Call it before each job."""
        if not self._members:
            self._assemble()
        return self._whereabouts

    def advance(self, job: Job) -> Report:
        answers = waiting = [member.advance.remote(job) for member in self._members]
        while waiting:
            ready, waiting = ray.wait(waiting)
            report: Report = ray.get(ready[0])
            if report.status == Status.FAILED:  # the others would wait for this one for ever
                if _PEER_GONE.search(report.reason or ""):
                    raise ConnectionError(report.reason)  # a lost worker, not a fault of the trial
                self._disband()
                return report
        first: Report = ray.get(answers[0])
        return first

    def _assemble(self) -> None:
        resources = self._context.resources
        member = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)(_Member)
        self._members = [member.remote(self._context) for _ in range(resources.workers)]
        host, port = ray.get(self._members[0].listen.remote())
        places = ray.get([one.place.remote() for one in self._members])
        self._whereabouts = [whereabouts for whereabouts, _ in places]
        gpus = shared_gpus([(whereabouts.node, own) for whereabouts, own in places])
        ray.get([one.join.remote(host, port, rank, gpus[rank]) for rank, one in enumerate(self._members)])

    def _disband(self) -> None:
        for member in self._members:
            ray.kill(member)
        self._members = []
