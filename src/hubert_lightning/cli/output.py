"""Printing a command's result on standard output."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

from hubert_lightning.corpus.shards import ShardSet


@runtime_checkable
class Sectioned(Protocol):
    """A result that lays itself out for a terminal."""

    def blocks(self) -> Iterator[str | list[dict[str, Any]]]:
        """Lines and tables."""


def show(result: Any, encode: Callable[[Any], str] | None) -> None:
    """A dictionary as a line per name, a list as a table, and an iterator as a line per item, as they come."""
    if isinstance(result, ShardSet):
        result = {
            name: value for name, value in result.header.items() if isinstance(value, int | float) and name != "version"
        }
    if isinstance(result, Iterator):
        for item in result:
            print(encode(item) if encode else "\t".join(map(_text, list(item.values())[:2])), flush=True)
    elif result is not None and encode:
        print(encode(result))
    elif isinstance(result, Sectioned):
        print("\n".join(table(block) if isinstance(block, list) else block for block in result.blocks()))
    elif isinstance(result, dict):
        print("\n".join(_lines(result)))
    elif isinstance(result, list):
        print(table(result))
    elif result is not None:
        print(result)


def table(rows: list[dict[str, Any]]) -> str:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) is not None for row in rows)]
    cells = [columns, *([_text(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _lines(values: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{name}:"
            yield from (f"{indent}  {line}" for line in table(value).splitlines())
        else:
            yield f"{indent}{name}: {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    if isinstance(value, float) and 0 < abs(value) < 0.1:  # an error rate, or a p-value
        return f"{value:.4f}" if abs(value) >= 0.0001 else f"{value:.0e}"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 100 else f"{value:.0f}"
    return "" if value is None else str(value)
