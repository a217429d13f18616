"""Lines in the layout of trtexec's logger."""

import time
from collections.abc import Callable

from halfstep.findings import Finding
from halfstep.progress import printable

Listener = Callable[[str, bool], None]
"""Takes a line, and whether it belongs on standard error."""


class Log:
    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener
        self.lines: list[str] = []
        self.findings: list[Finding] = []

    def bare(self, text: str, is_problem: bool = False) -> None:
        self.lines.append(printable(text))
        if self._listener:
            self._listener(self.lines[-1], is_problem)

    def say(self, level: str, *texts: str) -> None:
        for text in texts:
            self.bare(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [{level}] {text}", level in "WE")

    def info(self, *texts: str) -> None:
        self.say("I", *texts)

    def report(self, finding: Finding, level: str = "W") -> None:
        self.findings.append(finding)
        self.say(level, f"{finding.message} {finding.advice}")

    def warn(self, code: str, message: str, advice: str) -> None:
        self.report(Finding(code, message, advice))
