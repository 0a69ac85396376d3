"""Names a container as the script does, and finds the line that makes it."""

from __future__ import annotations

import os
import re
from types import CodeType

from . import stacks
from .walk import Walk, file_of, mro_of, name_of

# nn.Module keeps some of its attributes in these.
_ATTRIBUTE_TABLES = ("_modules", "_buffers", "_parameters")
_LARGEST_SOURCE = 1 << 20


def _source_of(file: str) -> str:
    try:
        with open(file, encoding="utf-8", errors="replace") as source:
            return source.read(_LARGEST_SOURCE)
    except OSError:
        return ""


class Place:
    """Keeps only names, so that the job can run on while its files are read."""

    def __init__(self, walk: Walk, number: int, is_one_of_many: bool) -> None:
        thing = walk.things[number]
        self.type, self.is_one_of_many = name_of(type(thing)), is_one_of_many
        self.steps: list[tuple[str, bool]] = []
        self.owner, self.is_metric = "", False
        # Where to seek its first assignment: a file, what comes before it there, and its name.
        self.scopes: list[tuple[str, str, str]] = []
        while number >= 0:
            name, holder = str(walk.names[number]), walk.holders[number]
            in_table = walk.is_item[number] and walk.names[holder] in _ATTRIBUTE_TABLES
            if in_table:
                holder = walk.holders[holder]
            is_item = walk.is_item[number] and not in_table
            if name != "":
                self.steps.insert(0, (name, is_item))
            if holder >= 0 and not is_item:
                self._add_scopes(walk.things[holder], name)
            number = holder
        self.scopes.sort(key=lambda scope: not stacks.is_users(scope[0]))

    def _add_scopes(self, holder: object, name: str) -> None:
        if type(holder) is dict:
            self.scopes.append((str(holder.get("__file__", "")), "", name))
        elif type(holder) is CodeType:
            if holder.co_name != "_worker_loop":
                self.scopes.append((holder.co_filename, f"def {holder.co_name}", name))
        else:
            cls = holder if issubclass(type(holder), type) else type(holder)
            bases = [(file_of(base), name_of(base)) for base in mro_of(cls)]
            if not self.scopes:
                self.owner = name_of(cls)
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
            "is_metric": self.is_metric,
            "file": file[len(here) :] if file.startswith(here) else file,
            "line": line,
        }
