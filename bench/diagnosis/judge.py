"""Decides whether what a launcher said about a job is right.

rankrun is judged by the root_cause of its --report, or of `explain --json`: the rank, class,
message, details and traceback.
torchrun is judged by its "Root Cause" section, which `accelerate launch` prints too. Any other bare
command is judged by what it prints last: the last rank that it names, and all from its last
traceback on. What has scrolled by before that does not count, for any of them.

A job with a bug is
  right   if its rank and its cause are named,
  wrong   if another rank is named, or another cause in place of its own,
  silent  otherwise, or if it had to be ended from outside.
A leak is right if the closing block names its variable, and wrong if any message names another.
A straggler is right if a notice names its rank and where its time goes, and wrong if one errs.
A healthy job is quiet, unless the launcher spoke or the job failed.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from cases import Case, Cause

# What counts as naming a cause. A bare exit status does not.
ANY_CAUSE = re.compile(
    r"\w*(?:Error|Exception): .*|\bSIG[A-Z]{3,}\b"
    r"|lost a peer|memory budget|OOM killer|out of space|\b(?:is|was) full\b"
)


@dataclass(frozen=True)
class Ending:
    status: int | None  # None if it ran out of time
    stderr: str
    rank: int | None = None
    explanation: str = ""
    failure_class: str = "unknown"
    is_from_log: bool = False


def of_rankrun(status: int | None, stderr: str, report: Path, is_from_log: bool = False) -> Ending:
    cause = json.loads(report.read_text())["root_cause"] if report.exists() else None
    if not cause:
        return Ending(status, stderr)
    details = [line["text"] for line in cause["details"] or []]
    explanation = "\n".join(filter(None, [cause["message"], *details, cause["traceback"]]))
    return Ending(status, stderr, cause["rank"], explanation, cause["class"], is_from_log)


def of_torchrun(status: int | None, stderr: str) -> Ending:
    _, found, last = stderr.rpartition("Root Cause (first observed failure):")
    if found:
        ranks = re.findall(r"^ *rank +: (\d+)", last, re.MULTILINE)
    else:
        ranks = re.findall(r"(?:\[rank:? ?|[Pp]rocess )(\d+)(?:\]| terminated)", stderr)
        _, found, last = stderr.rpartition("Traceback (most recent call last):")
        if not found:
            last = stderr.rstrip().rpartition("\n")[2]
    return Ending(status, stderr, int(ranks[-1]) if ranks else None, last)


def _names_another(cause: Cause, explanation: str) -> bool:
    named = ANY_CAUSE.findall(explanation)
    return any(not (cause.symptoms and re.search(cause.symptoms, text)) for text in named)


def _verdict_on_straggler(case: Case, cause: Cause, ending: Ending) -> str:
    notices = re.findall(
        r"^rankrun: rank (\d+) .* slows the job.*((?:\n  .*)+)", ending.stderr, re.M
    )
    for rank, lines in notices:
        if case.rank not in (int(rank), None) or not re.search(cause.pattern, lines):
            return "wrong"
    return "right" if notices else "silent"


def verdict(case: Case, ending: Ending) -> str:
    if case.cause is None:
        if ending.status != 0:
            return "failed"
        spoke = any(line.startswith("rankrun:") for line in ending.stderr.splitlines())
        return "spoke" if spoke else "quiet"
    if case.grows:
        named = re.findall(r"^  grows +(.*)", ending.stderr, re.MULTILINE)
        if not all(re.match(case.grows, line) for line in named):
            return "wrong"
        return "right" if re.search(f"^{case.grows}", ending.explanation, re.M) else "silent"
    if case.is_slow:
        return _verdict_on_straggler(case, case.cause, ending)
    if ending.status is None and not ending.is_from_log:
        return "silent"
    if not case.has_culprit:
        is_shown = re.search(case.cause.pattern, ending.explanation)
        return "wrong" if ending.rank is not None else "right" if is_shown else "silent"
    if ending.status == 0:
        return "right" if case.may_succeed else "silent"
    if case.rank is not None and ending.rank not in (case.rank, None):
        return "wrong"
    if case.cause.classes and ending.failure_class not in (*case.cause.classes, "unknown"):
        return "wrong"
    if re.search(case.cause.pattern, ending.explanation):
        is_whole = ending.is_from_log or re.search(case.cause.live, ending.explanation)
        return "right" if is_whole and case.rank in (ending.rank, None) else "silent"
    return "wrong" if _names_another(case.cause, ending.explanation) else "silent"
