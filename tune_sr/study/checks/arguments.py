"""Check that the code which a space names can be called with the arguments that it gives."""

from torch import nn

from tune_sr.spec import usercode
from tune_sr.spec.code import mentions
from tune_sr.spec.space import Space
from tune_sr.store.code import UserCode


def check_arguments(space: Space, code: UserCode) -> None:
    for mention in mentions(space.settings):
        function = code.load(mention.name)
        is_dataset = mention.key[0] == "data" and hasattr(function, "__getitem__")
        is_callback = mention.key[:2] == ("search", "callbacks") and hasattr(function, "on_trial_result")
        is_sampler = mention.key == ("search", "sampler") and hasattr(function, "sample_independent")
        if not (callable(function) or is_dataset or is_callback or is_sampler):
            raise space.document.error(
                mention.key, f"a {type(function).__name__} cannot be called. Give a class or a function."
            )
        if mention.arguments is None:
            continue
        positional = () if isinstance(function, type) else mention.positional
        if isinstance(function, nn.Module) or not callable(function):
            if mention.arguments:
                extra = (*mention.key[:-1], next(iter(mention.arguments)))
                message = "an object that is built already takes no arguments. Give its class."
                raise space.document.error(extra, message)
        elif wrong := usercode.unexpected_argument(function, mention.arguments, positional):
            key, message = wrong
            raise space.document.error(mention.key if key == "name" else (*mention.key[:-1], key), message)
