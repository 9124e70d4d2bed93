"""What `check_encoding` found."""

import dataclasses
import math
import textwrap
from typing import Any, Literal

from rpe_jax._errors import unknown_name
from rpe_jax.encodings import Dims


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """The outcome of one check.

    Attributes:
        name: the check's name.
        status: "passed", "failed" or "skipped".
        message: what was found, with the likely cause of a failure or the reason for a skip.
        measured: the check's measurement, if it has one.
        tolerance: the bound on that measurement. None if it is only reported.
        at_least: whether the measurement must exceed the bound, as an effect must, rather than stay within it.
    """

    name: str = ""
    status: Literal["passed", "failed", "skipped"]
    message: str
    measured: float | None = None
    tolerance: float | None = None
    at_least: bool = False

    def __str__(self) -> str:
        result = "" if self.measured is None else f"{self.measured:.1e}"
        if self.tolerance is not None:
            result += f" (at {'least' if self.at_least else 'most'} {self.tolerance:.0e})"
        status = self.status.upper() if self.status == "failed" else self.status
        lines = textwrap.wrap(self.message, 110, initial_indent=" " * 9, subsequent_indent=" " * 9)
        return "\n".join([f"{status:<9}{self.name:<16}{result}".rstrip(), *lines])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """Every check of one encoding. It is true if none failed, and `report["norms"]` is one check."""

    encoding: str
    dims: Dims
    seed: int
    checks: tuple[Check, ...]

    @property
    def failures(self) -> tuple[Check, ...]:
        """The checks that failed."""
        return tuple(check for check in self.checks if check.status == "failed")

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise unknown_name("check", name, (check.name for check in self.checks))

    def __str__(self) -> str:
        statuses = [check.status for check in self.checks]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
        return "\n".join([f"{self.encoding} with {self.dims}, seed {self.seed}", *map(str, self.checks), counts])

    def raise_if_failed(self) -> None:
        """Raise an AssertionError that explains each failure. For use in a test."""
        if self.failures:
            raise AssertionError("\n".join([f"{self.encoding} fails with {self.dims}:", *map(str, self.failures)]))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values. A measurement that is not finite becomes None."""
        checks = [dataclasses.asdict(check) for check in self.checks]
        for check in checks:
            if check["measured"] is not None and not math.isfinite(check["measured"]):
                check["measured"] = None
        dims = dataclasses.asdict(self.dims) | {"grid": self.dims.grid and list(self.dims.grid)}
        return {"encoding": self.encoding, "passed": self.passed, "dims": dims, "seed": self.seed, "checks": checks}


def passed(message: str, measured: float | None = None) -> Check:
    return Check(status="passed", message=message, measured=measured)


def failed(message: str) -> Check:
    return Check(status="failed", message=message)


def skipped(reason: str) -> Check:
    return Check(status="skipped", message=reason)


def judged(measured: float, tolerance: float, good: str, bad: str, *, at_least: bool = False) -> Check:
    """Pass or fail on a measurement. NaN fails."""
    ok = measured >= tolerance if at_least else measured <= tolerance
    return Check(
        status="passed" if ok else "failed",
        message=good if ok else bad,
        measured=float(measured),
        tolerance=tolerance,
        at_least=at_least,
    )
