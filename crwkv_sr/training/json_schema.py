"""The schema of an option file as JSON Schema, with which editors complete and check keys."""

from typing import Any

from ..config import schema
from ..config.checking import Section, arguments, takes_any_key
from ..data.degradations import TYPES
from ..models.settings import choices
from .options import OWN_DATASETS


def json_schema() -> dict[str, Any]:
    """Strict for our model and dataset, and for whatever is registered now; other types pass."""
    shared: dict[str, Any] = {}

    def of(section: type[Section]) -> dict[str, Any]:
        found = _for_yaml(section.model_json_schema())
        shared.update(found.pop("$defs", {}))
        return found

    for kind, (known, base) in (choices() | {"step": (TYPES, Section)}).items():
        names = sorted(name for name, target in known.items() if not takes_any_key(target))
        cases = [_when("type", [name], of(arguments(known[name], base))) for name in names]
        hint = {"type": {"type": "string", "examples": sorted(known)}}
        shared[kind] = {"type": ["object", "null"], "properties": hint, "allOf": cases}
    step = {"anyOf": [{"enum": sorted(TYPES)}, {"$ref": "#/$defs/step"}]}
    shared["degradation"] = {"anyOf": [step, {"type": "array", "items": step}]}
    shared["dataset"] = _when("type", ["RestorationDataset", *OWN_DATASETS], of(schema.Dataset))
    shared["train"] = of(schema.TrainStep)
    whole = _when("model_type", ["RestorationModel", "SRModel", "SwinIRModel"], of(schema.OptionFile))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **whole, "$defs": dict(sorted(shared.items()))}


def _when(key: str, names: list[str], then: dict[str, Any]) -> dict[str, Any]:
    return {"if": {"properties": {key: {"enum": names}}}, "then": then}


def _for_yaml(node: Any) -> Any:
    """Pydantic's schema with its sections closed and linked, and `~` allowed for every key that may be left out."""
    if not isinstance(node, dict):
        return [_for_yaml(item) for item in node] if isinstance(node, list) else node
    if "built" in node:
        return {"$ref": f"#/$defs/{node['built']}"}
    node = {key: _for_yaml(item) for key, item in node.items() if key not in ("title", "format") or type(item) is dict}
    if node.get("default", 0) is None:
        del node["default"]
    if "properties" in node:
        for key in node["properties"].keys() - set(node.get("required", ())):
            node["properties"][key] = {"anyOf": [node["properties"][key], {"type": "null"}]}
        node["additionalProperties"] = False
    return node
