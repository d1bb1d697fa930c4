"""The manual's pages, and the commands and files that they show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_page(name):
    return (ROOT / name).read_text()


def commands(page):
    """Each shell line without its comment: those that are indented by four, and those in a `bash` block."""

    def indented_if_shell(block):
        return re.sub("(?m)^(?=.)", "    ", block[2]) if block[1] in ("bash", "sh") else ""

    text = FENCED.sub(indented_if_shell, page).replace("\\\n", " ")
    return [re.sub(r"\s+# .*", "", line) for line in re.findall(r"^    (\S.*)$", text, re.MULTILINE)]


def shown_files(page):
    """The YAML blocks whose first line is a comment with a file's name."""
    named = [(re.match(r"# (\S+\.yaml)\n", text), text) for kind, text in FENCED.findall(page) if kind == "yaml"]
    return {name[1]: text for name, text in named if name}


def shown_output(page):
    return "".join(text for kind, text in FENCED.findall(page) if kind == "text")
