"""Names a container as the script does, and finds the line that makes it."""

from __future__ import annotations

import os
import re
from types import CodeType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# nn.Module keeps some of its attributes in these.
_ATTRIBUTE_TABLES = ("_modules", "_buffers", "_parameters")
_LARGEST_SOURCE = 1 << 20


def alike(walk: Any, findings: list[Any]) -> list[list[Any]]:
    """Groups three or more items of one container, or attributes of one name and class."""
    groups: dict[object, list[Any]] = {}
    for finding in findings:
        number = finding.number
        holder = walk.things[walk.holders[number]]
        is_variable = walk.holders[walk.holders[number]] < 0
        within = id(holder) if walk.is_item[number] or is_variable else id(type(holder))
        name = None if walk.is_item[number] else walk.names[number]
        groups.setdefault((within, name, finding.since), []).append(finding)
    return [
        part
        for group in groups.values()
        for part in ([group] if len(group) > 2 else [[one] for one in group])
    ]


def _source_of(file: str) -> str:
    try:
        with open(file, encoding="utf-8", errors="replace") as source:
            return source.read(_LARGEST_SOURCE)
    except OSError:
        return ""


class Place:
    """Keeps only names, so that the job can run on while its files are read."""

    def __init__(self, walks: Any, walk: Any, number: int, is_one_of_many: bool) -> None:
        thing = walk.things[number]
        self.type, self.is_one_of_many = walks.name_of(type(thing)), is_one_of_many
        self.steps: list[tuple[Any, bool]] = []
        self.owner, self.is_metric = "", False
        # Where to look for its first assignment: a file, what comes before it there, and its name.
        self.scopes: list[tuple[str, str, str]] = []
        while number >= 0:
            name, holder = walk.names[number], walk.holders[number]
            in_table = walk.is_item[number] and walk.names[holder] in _ATTRIBUTE_TABLES
            if in_table:
                holder = walk.holders[holder]
            is_item = walk.is_item[number] and not in_table
            if name != "":
                self.steps.insert(0, (name, is_item))
            if holder >= 0 and not is_item:
                self._add_scopes(walks, walk.things[holder], name)
            number = holder
        self.scopes.sort(key=lambda scope: not walk.shapes.is_users(scope[0]))

    def _add_scopes(self, walks: Any, holder: Any, name: str) -> None:
        if type(holder) is dict:
            self.scopes.append((str(holder.get("__file__", "")), "", name))
        elif type(holder) is CodeType:
            if holder.co_name != "_worker_loop":
                self.scopes.append((holder.co_filename, f"def {holder.co_name}", name))
        else:
            cls = holder if issubclass(type(holder), type) else type(holder)
            bases = [(walks.file_of(base), walks.name_of(base)) for base in walks.mro_of(cls)]
            if not self.scopes:
                self.owner = walks.name_of(cls)
                self.is_metric = any("/torchmetrics/" in file for file, _ in bases)
            self.scopes += [(file, f"class {base}", name) for file, base in bases]

    def _line(self) -> tuple[str, int, str]:
        for file, scope, name in self.scopes[:12]:
            source = _source_of(file)
            start = re.search(rf"\b{re.escape(scope)}\b", source) if scope else None
            word = re.escape(name)
            assigned = rf"\b{word}\b(?:\s*,\s*[\w.]+)*\s*(?::[^=\n]+)?=(?!=)|(?:def|for) {word}\b"
            indent = r"^(?=\S)" if not scope else "^"
            for lead in (indent + r"(?:[^#(\n]*?|\s*def .*?)", r"^(?:[^#\n]*;)?[^#(\n]*?"):
                pattern = re.compile(f"{lead}(?:{assigned})", re.MULTILINE)
                offset = source.rfind("\n", 0, start.start()) + 1 if start else 0
                found = pattern.search(source, offset)
                if found:
                    return file, source.count("\n", 0, found.end()) + 1, source
        return "", 0, ""

    def facts(self) -> dict[str, object]:
        file, line, source = self._line()
        path = ""
        for name, is_item in self.steps:
            if not is_item:
                path += f"[{name}]" if name.isdigit() else f".{name}"
            elif not self.is_one_of_many and (f'"{name}"' in source or f"'{name}'" in source):
                path += f'["{name}"]'
            else:
                path += "[...]"  # a key that is not in the code is the user's data
        if self.is_one_of_many:
            path = re.sub(r"\[\d+\]", "[...]", path)
        here = os.getcwd() + "/"
        return {
            "path": path.lstrip("."),
            "type": self.type,
            "owner": self.owner,
            "is_metric": int(self.is_metric),
            "file": file[len(here) :] if file.startswith(here) else file,
            "line": line,
        }
