"""The interface of a backend, which runs the trials."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tune_sr.store.lock import Lease

if TYPE_CHECKING:  # these take seconds to import, and a backend may want to use that time
    from tune_sr.study.search.ledger import Ledger
    from tune_sr.training.problem import Problem


class Backend(ExitStack, ABC):
    """A backend is entered before the data is read, and closed after the last trial."""

    def check(self, problem: "Problem") -> None:
        """Refuse a problem that this backend cannot run, before anything is written."""

    @abstractmethod
    def run_trials(self, problem: "Problem", lease: Lease, ledger: "Ledger") -> None:
        """Run some or all of the ledger's jobs, and record each report. The caller repeats until done."""
