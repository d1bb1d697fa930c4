"""Finding and reading YAML settings, and checking them against typed signatures."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from hubert_lightning.errors import UserError

SHIPPED = Path(__file__).parents[1] / "conf"

Config = TypeVar("Config")


def find_settings(name: str, kinds: Sequence[str], beside: Path = Path()) -> Path:
    """A YAML file, or the name of one that ships in one of the given folders of conf/."""
    shipped = {path.stem: path for kind in kinds for path in sorted((SHIPPED / kind).glob("*.yaml"))}
    if (beside / name).is_file():
        return beside / name
    if name not in shipped:
        raise UserError(f"{name} is not a file, nor one of these names: {', '.join(shipped)}.")
    return shipped[name]


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 24:00:00 as a number, 007 as 7 and `no` as false, and lets a repeated key pass in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in keys[:number]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][\d_]*)",
    "float": r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, place: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{place} is not valid YAML: {' '.join(str(error).split())}") from None


def read_settings(path: Path) -> dict[str, Any]:
    settings = parse_yaml(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings, as lines of `name: value`.")
    return settings


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later settings win, name by name at every depth."""
    result: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict):
                result[name] = merged(_kept_under(value, result.get(name)), value)
            elif str(name).endswith("+") and isinstance(value, list):  # jsonargparse's way to add to a list
                result[name] = [*result.get(name, []), *value]
            else:
                result[name] = value
    return result


def _kept_under(later: dict[str, Any], earlier: Any) -> dict[str, Any]:
    """Options alone apply to the class that was chosen before. Another class does not inherit its options."""
    if isinstance(earlier, str) and "init_args" in later:
        return {"class_path": earlier}
    if not isinstance(earlier, dict):
        return {}
    is_another_class = later.get("class_path", earlier.get("class_path")) != earlier.get("class_path")
    return {} if is_another_class and "class_path" in earlier else earlier


def leaves(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        found |= leaves(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return found


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """`--a.b=1` or `--a.b 1` as nested settings."""
    overrides: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        name, equals, text = word.partition("=")
        if not name.startswith("--") or (not equals and (text := next(words, "--")).startswith("--")):
            raise UserError(f"Cannot understand {word}. An override looks like --trainer.max_steps=1000.")
        value = parse_yaml(text, name)
        for key in reversed(name[2:].split(".")):
            value = {key: value}
        overrides = merged(overrides, value)
    return overrides


@contextmanager
def one_line_errors(place: object = None) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise UserError(f"{f'{place}: ' if place else ''}{' '.join(str(error).split())[:400]}") from None


def build(kind: type[Config], settings: Mapping[str, Any], place: object) -> Config:
    """An instance of a dataclass, refusing unknown names and wrong types."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind)
    with one_line_errors(place):
        return kind(**vars(parser.instantiate_classes(parser.parse_object(dict(settings)))))
