"""What every control is planned from."""

from dataclasses import dataclass, replace

from tune_sr.compression.state import CompressedModel
from tune_sr.spec.settings import FROM_DENSE
from tune_sr.store.records import Goal
from tune_sr.store.run import Experiment, Winner, total_epochs
from tune_sr.study.chain.planning import Planner
from tune_sr.study.search.plan import Plan
from tune_sr.support.json_values import Json


@dataclass(frozen=True)
class Comparison:
    """A control's experiment, and the round that it is compared with."""

    planner: Planner
    experiment: Experiment
    chain: list[Winner]  # from the dense round to the compared one
    goal: Goal  # of the compared round

    @property
    def seed(self) -> int:
        return self.experiment.seed(self.planner.settings.seed, -1)

    def search_from(self, start: CompressedModel | None, model: Json | None = None) -> Plan:
        """Plan the compared round's search from another network, with as much training in all as it had."""
        model = model or self.chain[0].result.config.model
        is_pretrained = self.experiment.control in FROM_DENSE
        epochs = total_epochs(self.chain[1:] if is_pretrained else self.chain)
        plan = self.planner.search_after(self.chain[-2], self.experiment, self.goal, model, start, epochs)
        return plan if is_pretrained else replace(plan, fine_tune_factor=None)
