"""A tagger whose score must not follow the jet's mass, so that a cut on it sculpts no false peak."""

from torch.nn.functional import cosine_similarity, cross_entropy


def mass_correlation(logits, targets, extras):
    """Return the correlation between the score and the mass of the background jets."""
    score, mass = logits.softmax(1)[targets == 0, 1], extras["jet_mass"][targets == 0]
    return cosine_similarity(score - score.mean(), mass - mass.mean(), dim=0)  # 0 for a batch of one


def step(model, batch, strength):
    logits = model(batch.inputs)
    fit, correlation = (
        cross_entropy(logits, batch.targets),
        mass_correlation(logits, batch.targets, batch.extras),
    )
    return {"loss": fit + strength * correlation.square(), "fit": fit, "correlation": correlation}


def merit(logits, targets, extras):
    """The metric must count the correlation too. By accuracy alone, the weakest penalty would win."""
    return (logits.argmax(1) == targets).float().mean() - mass_correlation(logits, targets, extras).abs()
