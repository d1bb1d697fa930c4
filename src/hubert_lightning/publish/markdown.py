"""Writing Markdown."""

import re


def quoted(text: str) -> str:
    """A user's text, which cannot become a link, a tag or another cell. Every renderer takes an entity as text."""
    if re.fullmatch(r"[\w.-]+(/[\w.-]+)?", text):
        return f"`{text}`"
    return re.sub(r"[^\w ]|_", lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def table(rows: list[dict[str, str | None]]) -> str:
    """Of the columns that have a value. Cells are Markdown."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, ["---"] * len(names), *([row[name] or "" for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(language: str, lines: list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def section(title: str, parts: list[str]) -> list[str]:
    return [f"## {title}", *parts] if parts else []
