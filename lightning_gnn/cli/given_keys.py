"""Telling the keys that the user has given from those of the configuration files that ship."""

import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir

PART_SECTIONS = ("model", "task", "sampler")
_GLOBAL = "# @package _global_"


def given_keys(overrides: Sequence[str]) -> dict[str, set[str]]:
    """By section, the keys that the overrides and the user's own files set.

    Hydra does not say where a key came from. So this composes the overrides again, over copies of
    the shipped files in which those sections are empty.
    """
    additions = [line for line in overrides if not line.startswith("~")]
    with tempfile.TemporaryDirectory() as folder:
        _copy_without_sections(resources.files("lightning_gnn.conf"), Path(folder))
        with initialize_config_dir(folder, version_base="1.3"):
            composed = compose("config", additions)
    return {section: set(composed.get(section, ())) for section in PART_SECTIONS}


def shipped_keys(group: str, option: str) -> set[str] | None:
    """Those of one shipped file, or None if the option is the user's."""
    file = resources.files("lightning_gnn.conf") / group / f"{option}.yaml"
    return set(yaml.safe_load(file.read_text())) if file.is_file() else None


def _copy_without_sections(source: Any, target: Path) -> None:
    for entry in source.iterdir():
        if entry.is_dir():
            (target / entry.name).mkdir()
            _copy_without_sections(entry, target / entry.name)
        elif entry.name.endswith(".yaml"):
            text = entry.read_text()
            content = yaml.safe_load(text)
            header = ""
            if text.startswith(_GLOBAL):
                header = f"{_GLOBAL}\n"
                content = {key: item for key, item in content.items() if key not in PART_SECTIONS}
            elif target.name in PART_SECTIONS:
                content = {key: item for key, item in content.items() if key == "defaults"}
            (target / entry.name).write_text(header + yaml.safe_dump(content, sort_keys=False))
