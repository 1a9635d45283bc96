"""The JSON Schema of a space, for editors. `python -m tune_sr.study.schema` prints it."""

import json
from typing import Any

from tune_sr.compression.criteria import CRITERIA
from tune_sr.spec.quantization import Widths
from tune_sr.spec.settings import COSTS, Settings
from tune_sr.spec.training import Training
from tune_sr.support.json_values import Json
from tune_sr.tasks import TASKS, task_named

_DISTRIBUTION = {"$ref": "#/$defs/Distribution"}


def _one_key(name: str, value: Json, **others: Any) -> Json:
    properties = {name: value, **others}
    return {"type": "object", "properties": properties, "required": [name], "additionalProperties": False}


def _searchable(schema: Json) -> Json:
    """Return a section's schema with a distribution allowed in place of each value."""
    properties = {}
    for name, field in schema["properties"].items():
        if "items" in field:
            field = field | {"items": {"anyOf": [field["items"], _DISTRIBUTION]}}
        properties[name] = {"description": field.get("description", name), "anyOf": [field, _DISTRIBUTION]}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _by_round(schema: Json) -> Json:
    """Return a section's schema in which each key takes a value, a distribution, or one for each round."""
    section = _searchable(schema)
    for field in section["properties"].values():
        each_round = {"type": "array", "items": {"anyOf": field["anyOf"]}, "minItems": 1}
        field["anyOf"] = [*field["anyOf"], each_round]
    return section


def space_schema() -> Json:
    schema, training = Settings.model_json_schema(), Training.model_json_schema()
    options = {"type": "array", "minItems": 1}
    bounds = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
    kinds = [_one_key("choice", options), _one_key("grid", options), _one_key("uniform", bounds)]
    kinds += [_one_key("loguniform", bounds), _one_key("int", bounds, step={"type": "integer", "minimum": 1})]
    schema["$defs"] |= {
        "Distribution": {"anyOf": kinds},
        "Optimizer": _searchable(training["$defs"]["Optimizer"]),
        "Training": _searchable(training),
    }
    schema["properties"]["task"]["enum"] = list(TASKS)
    pruning = schema["$defs"]["Pruning"]["properties"]
    pruning["criterion"]["anyOf"] = [{"enum": list(CRITERIA)}, {"pattern": ":"}]
    schema["$defs"]["Search"]["properties"]["budget"]["propertyNames"] = {"enum": list(COSTS)}
    models = dict.fromkeys(model for name in TASKS for model in task_named(name).models.values())
    built_in = [_searchable(model.model_json_schema()) for model in models]
    own = {"type": "object", "properties": {"name": {"pattern": ":"}}, "required": ["name"]}
    schema["properties"]["model"] = {"anyOf": [*built_in, own, {"type": "string"}, _DISTRIBUTION]}
    schema["properties"]["training"] = {"anyOf": [{"$ref": "#/$defs/Training"}, _DISTRIBUTION]}
    pruning["training"] = {"$ref": "#/$defs/Training"}
    widths = Widths.model_json_schema()
    layer = _by_round(widths["$defs"]["LayerWidths"])
    own_keys = schema["$defs"]["Quantization"]["properties"]
    own_keys |= _by_round(widths)["properties"]
    own_keys["layers"] = {
        "description": own_keys["layers"]["description"],
        "type": "object",
        "additionalProperties": {"anyOf": [layer, layer["properties"]["bits"]]},
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


if __name__ == "__main__":
    print(json.dumps(space_schema(), indent=1))
