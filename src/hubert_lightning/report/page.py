"""The parts of an HTML page that needs no other file. Each escapes the text that it is given."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
SHORT_TEXT = 32  # letters. A cell with no more is not wrapped.
DIRECTION = ' dir="auto"'
STYLE = """
body { max-width: 68rem; margin: 0 auto; padding: 1.5rem 1rem 4rem; color: #1c232b; background: #fff;
  font: 1rem/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 1.9rem }
h2 { margin: 2.5rem 0 .4rem; padding-top: 1rem; border-top: 1px solid #d9dee4; font-size: 1.3rem }
p { max-width: 50rem; margin: .4rem 0 1rem; color: #505a66 }
.notice { max-width: none; padding: .6rem .9rem; border-left: 4px solid #d9611c; background: #fdf3ea; color: inherit }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); gap: 0 1.2rem }
figure { margin: .6rem 0 }
.panels figure { display: flex; flex-direction: column; justify-content: space-between }
figcaption { font-size: .9rem; font-weight: 600 }
svg { display: block; width: 100%; height: auto }
.wide { overflow-x: auto; background: linear-gradient(to left, #fff 50%, #fff0) right / 3rem 100% no-repeat local,
  linear-gradient(to left, #1c232b40, #1c232b00) right / 1rem 100% no-repeat }  /* a shadow, if there is more */
.wide svg { min-width: 56rem }
table { margin: .6rem 0; border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums;
  overflow-wrap: normal }
th, td { padding: .35rem 1.2rem .35rem 0; border-bottom: 1px solid #e6e9ed; text-align: left; vertical-align: top }
th { border-color: #6b7480; vertical-align: bottom }
td, code { white-space: nowrap }
td.long { min-width: 16rem; white-space: normal }
.number { text-align: right }
"""


def page(title: str, parts: Iterable[str], style: str = "") -> bytes:
    head = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{STYLE}{style}</style></head><body><h1>{escape(title)}</h1>"
    )
    return "\n".join([head, *parts, "</body></html>\n"]).encode(errors="replace")  # a folder's name may not be UTF-8


def section(title: str, introduction: str, parts: Iterable[str]) -> str:
    """Nothing, where there is nothing to show."""
    body = "\n".join(filter(None, parts))
    return body and f"<section><h2>{escape(title)}</h2>{introduction and paragraph(introduction)}\n{body}</section>"


def paragraph(text: str) -> str:
    return f"<p>{_with_commands(text)}</p>"


def notice(text: str) -> str:
    return f'<p class="notice">{_with_commands(text)}</p>'


def wide_figure(caption: str, svg: str) -> str:
    """It scrolls sideways on a narrow screen."""
    return _figure(caption, f'<div class="wide">{svg}</div>')


def panels(plots: dict[str, str]) -> str:
    """Small plots by their captions, as many to a row as fit."""
    figures = "".join(_figure(caption, svg) for caption, svg in plots.items())
    return figures and f'<div class="panels">{figures}</div>'


def table(
    rows: list[dict[str, Any]], columns: dict[str, tuple[str, str]], classes: Sequence[Mapping[str, str]] = ()
) -> str:
    """`columns` gives each key's heading and, for numbers, their format. Empty columns are left out.

    `classes` has, for each row, the CSS classes of some of its cells.
    """
    heads, lines = "", [""] * len(rows)
    for key, (heading, form) in columns.items():
        if any(row.get(key) is not None for row in rows):
            look = ["number"] if form else []
            heads += _cell("th", heading, look)
            for number, row in enumerate(rows):
                own = [classes[number][key]] if classes and key in classes[number] else []
                text = "" if row.get(key) is None else format(row[key], form)
                lines[number] += _cell("td", text, (look or ["long"] * (len(text) > SHORT_TEXT)) + own)
    body = "".join(f"<tr>{line}</tr>\n" for line in (heads, *lines))
    return heads and f'<div class="wide"><table>{body}</table></div>'


def _with_commands(text: str) -> str:
    return re.sub(r"`(hubert [a-z -]+)`", r"<code>\1</code>", escape(text))


def _cell(tag: str, text: str, classes: list[str]) -> str:
    look = f' class="{" ".join(classes)}"' if classes else ""
    return f"<{tag}{look}{'' if 'number' in classes else DIRECTION}>{escape(text)}</{tag}>"


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{escape(caption)}</figcaption>{content}</figure>"
