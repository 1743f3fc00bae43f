"""Every released setting of the service keeps its name and default, and every setting is documented."""

import re
from pathlib import Path

from oddhost.server.config import ServerConfig
from tests.compatibility.snapshot import find_incompatibilities, load_snapshot

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
# The page that documents each TOML table. The empty name is the top level.
PAGE_BY_TABLE = {
    "": "service.md",
    "notify": "notifications.md",
    "placement": "control.md",
    "prometheus": "prometheus.md",
    "push": "pushing.md",
}


def find_properties(schema, definitions):
    """Return the properties of the table that a JSON schema describes, directly or as a list or union member."""
    if "$ref" in schema:
        return find_properties(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    properties = dict(schema.get("properties", {}))
    for member in [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]:
        properties |= find_properties(member, definitions)
    return properties


def describe_settings():
    """Map each setting's dotted name to its default, which is None if it is absent or depends on the machine."""
    root = ServerConfig.model_json_schema()

    def iterate_settings(schema, prefix):
        for name, field in find_properties(schema, root["$defs"]).items():
            nested = list(iterate_settings(field, f"{prefix}{name}."))
            yield from nested or [(prefix + name, field.get("default"))]

    return dict(iterate_settings(root, ""))


def is_documented(setting):
    """Return whether the page of the setting's table has its name in a code span or as a TOML key."""
    setting = setting.replace("placement.webhook.", "notify.webhook.")  # The docs refer to this for its keys.
    table = setting.partition(".")[0] if "." in setting else ""
    name = setting.rpartition(".")[2]
    text = (DOCS_DIRECTORY / PAGE_BY_TABLE[table]).read_text(encoding="utf-8")
    return re.search(rf"`(\w+\.)*{name}`|^{name} = |^\[(\w+\.)+{name}\]", text, re.MULTILINE) is not None


def test_settings_keep_released_names_and_defaults():
    assert find_incompatibilities(load_snapshot("settings"), describe_settings()) == []


def test_every_setting_is_documented():
    assert [setting for setting in describe_settings() if not is_documented(setting)] == []


def test_is_documented_rejects_unknown_setting():
    assert not is_documented("max_widgets")
    assert not is_documented("push.port")
