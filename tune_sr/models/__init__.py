"""The built-in networks. They take and return physical units: their normalisation is part of them."""

from collections.abc import Sequence

from torch import nn

from tune_sr.data.facts import Facts
from tune_sr.models.classifiers import ConvClassifier, Perceptron
from tune_sr.models.residual import Residual
from tune_sr.models.shares import Shares
from tune_sr.spec.base import Section
from tune_sr.spec.trial import ConvClassifierSettings, PerceptronSettings, ResidualSettings, SharesSettings

_NETWORKS: dict[type[Section], type[nn.Module]] = {
    SharesSettings: Shares,
    ResidualSettings: Residual,
    PerceptronSettings: Perceptron,
    ConvClassifierSettings: ConvClassifier,
}


def built_in(settings: Section, facts: Facts, periodic: Sequence[str]) -> nn.Module:
    return _NETWORKS[type(settings)](settings, facts, periodic)
