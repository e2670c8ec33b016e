"""Write the declared options into the public signatures, their docstrings and the manual.

    python -m tools.write_options

For each function in `rp2_utils/api`, it rewrites the declared keywords after `*` and the
docstring's "Options:" section. A test fails if the result differs from what is there.
"""

import re
import textwrap
from dataclasses import fields
from pathlib import Path

from rp2_utils.options.declared import DECLARED, Declared
from rp2_utils.options.flags import flag_of
from rp2_utils.options.parsed import ACCEPTED, declaration_for

ROOT = Path(__file__).parents[1]
_DEFAULTS = {one.name: one.default for one in fields(Declared)}
_KEYWORDS = re.compile(r"^( +)\*,\n((?:\1\w+: .*\n)*)", re.MULTILINE)
_PAGE = """# Options

Every option of the functions, the loading script and the commands. Lists may be Python lists, or
text with commas. Letter case, spaces and repeats do not matter, but rules of `copies` multiply.
`None` stands for the default. A bad value fails before any transfer.
This page is written by `python -m tools.write_options`.
"""


def _keyword(job: str, name: str) -> str:
    annotation, default = declaration_for(job, name).kind.annotation, _DEFAULTS[name]
    default = default if isinstance(default, bool | int | float | str) else None
    if default is None or name == "epochs":
        annotation += " | None"
    return f"{name}: {annotation} = {default!r}".replace("'", '"')


def _with_options(job: str, source: str) -> str:
    match = _KEYWORDS.search(source)
    assert match, job
    indent, signature_start = match[1], source.rindex("def ", 0, match.start())
    positional = re.findall(r"(\w+): ", source[signature_start : match.start()])
    # load_dataset's `split` is that of `datasets`, and not the option of that name.
    declared = DECLARED.keys() - ({"split"} if job == "load_dataset" else set())
    own = [
        line.strip() for line in match[2].splitlines() if line.split(":")[0].strip() not in declared
    ]
    ours = [f"{_keyword(job, name)}," for name in ACCEPTED[job] if name not in positional]
    source = (
        source[: match.start(2)]
        + "".join(f"{indent}{line}\n" for line in ours + own)
        + source[match.end(2) :]
    )
    explained = (
        textwrap.fill(
            f"{name}: {declaration_for(job, name).help}",
            100,
            initial_indent=" " * 8,
            subsequent_indent=" " * 12,
        )
        for name in ACCEPTED[job]
    )
    section = "    Options:\n" + "\n".join(explained) + '\n    """'
    return re.sub(r'    Options:\n.*?    """', lambda _: section, source, count=1, flags=re.DOTALL)


def _with_load_options(source: str) -> str:
    match = _KEYWORDS.search(source)
    assert match
    keywords = (line.partition(" = ")[0] for line in match[2].splitlines())
    lines = [line for line in keywords if not line.startswith(("    split:", "    streaming:"))]
    fields = r'(?<=overloads."""\n\n)(    \w+: .*\n)*'
    return re.sub(fields, lambda _: "\n".join(lines) + "\n", source)


def _page() -> str:
    lines = [_PAGE]
    for heading in dict.fromkeys(one.heading for one in DECLARED.values()):
        lines += [f"## {heading}\n", "| Option | Flag | Meaning | Taken by |", "|---|---|---|---|"]
        for name in (name for name, one in DECLARED.items() if one.heading == heading):
            jobs = [job for job, names in ACCEPTED.items() if name in names]
            is_on_command_line = set(jobs) - {"load_dataset", "TokenDataset", "TrainingStream"}
            flag = f"`{flag_of(name)}`" if is_on_command_line else ""
            lines.append(f"| `{name}` | {flag} | {DECLARED[name].help} | {', '.join(jobs)} |")
        lines.append("")
    return "\n".join(lines)


def rendered() -> dict[Path, str]:
    """Each file, as it should be."""
    files = {ROOT / "docs/options.md": _page()}
    for path in sorted(ROOT.glob("rp2_utils/api/*.py")):
        # Cut before each public function or class. The overloads of load_dataset are left as is.
        parts = re.split(
            r"^(?=@suggests_keywords|class TrainingStream)", path.read_text(), flags=re.M
        )
        for place, part in enumerate(parts[1:], 1):
            job = re.findall(r"(?:def|class) (\w+)", part)[0]
            parts[place] = _with_options(job, part) if ACCEPTED[job] else part
        text = "".join(parts)
        files[path] = _with_load_options(text) if "class LoadOptions" in text else text
    return files


if __name__ == "__main__":
    for file, text in rendered().items():
        file.write_text(text)
