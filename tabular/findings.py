"""Findings, which are the results of checks, and the causes that `diagnose` infers from them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, model_serializer, model_validator

from tabular.messages import Interface, Message, Text, make_message, render_suggestions

Status = Literal["fail", "warn", "skipped", "pass"]
type Advice = Text | Sequence[Text]  # one suggestion, or several that may be omitted separately
# `remove_redundant_advice` drops a suggestion that names one of these if it was already given.
SUGGESTED_OPTIONS = ("tune_threshold", "threshold", "eval_data", "time", "group", "date_order")
SEVERITY_ORDER: tuple[Status, ...] = ("fail", "warn", "skipped", "pass")


def make_suggestions(advice: Advice) -> tuple[Message, ...]:
    """Convert `advice` to one Message for each non-empty suggestion."""
    texts = advice if isinstance(advice, Sequence) and not isinstance(advice, str) else [advice]
    return tuple(make_message(text) for text in texts if text)


class _WithSuggestions(BaseModel):
    """A model with suggestions. Its JSON also has them as `advice`, rendered for the terminal."""

    suggestions: tuple[Message, ...] = ()

    @property
    def advice(self) -> str:
        """The suggestions as one string, with options rendered as Python keywords."""
        return self.render_advice("python")

    def render_advice(self, interface: Interface) -> str:
        return render_suggestions(self.suggestions, interface)

    @model_validator(mode="before")
    @classmethod
    def _convert_advice_to_suggestions(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "suggestions" not in fields:
            return fields | {"suggestions": make_suggestions(fields.get("advice", ""))}
        return fields

    @model_serializer(mode="wrap")
    def _serialize_with_advice(self, serialize: Any) -> Any:
        fields = serialize(self)
        suggestions = fields.pop("suggestions")
        return fields | {"advice": self.render_advice("terminal"), "suggestions": suggestions}


class Finding(_WithSuggestions):
    """The result of one check.

    Attributes:
        code: The stable identifier of the check, as listed in docs/findings.md.
        status: "fail", "warn", "skipped" or "pass".
        message: What the check measured.
        advice: Suggestions to fix the problem, or "".
        evidence: The measured values, by name.
    """

    model_config = {"frozen": True}

    code: str
    status: Status
    message: str
    evidence: dict[str, Any] = {}

    @property
    def is_notable(self) -> bool:
        """Whether reports display it: a failure, a warning, or a note (a pass with advice)."""
        return self.status in ("fail", "warn") or bool(self.suggestions)


def make_finding(
    code: str, status: Status, message: str, advice: Advice = "", **evidence: Any
) -> Finding:
    suggestions = make_suggestions(advice)
    return Finding(
        code=code, status=status, message=message, suggestions=suggestions, evidence=evidence
    )


class Check(NamedTuple):
    """The definition of a check: its finding code, and its advice and status if it fires."""

    code: str
    advice: Advice
    pass_message: str = ""  # if set, replaces the message when the check passes
    severity: Status = "warn"  # "pass" makes it a note on something that tabular handles

    def to_finding(self, is_triggered: Any, message: str, **evidence: Any) -> Finding:
        """Return a finding with status `severity` if `is_triggered`, and "pass" otherwise."""
        if is_triggered:
            return make_finding(self.code, self.severity, message, self.advice, **evidence)
        return make_finding(self.code, "pass", self.pass_message or message, **evidence)

    def to_skipped_finding(self, reason: str) -> Finding:
        return make_finding(self.code, "skipped", reason)


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITY_ORDER.index(finding.status))


def _filter_suggestions(
    findings: Iterable[Finding], is_applicable: Callable[[str], bool]
) -> list[Finding]:
    """Return `findings` with the suggestions for whose every option name `is_applicable` holds."""
    filtered_findings = []
    for finding in findings:
        suggestions = tuple(
            suggestion
            for suggestion in finding.suggestions
            if all(is_applicable(option.name) for option in suggestion.options)
        )
        filtered_findings.append(finding.model_copy(update={"suggestions": suggestions}))
    return filtered_findings


def remove_redundant_advice(given: Mapping[str, Any], findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` without the suggestions that name an option already in `given`."""
    given_names = {name for name in SUGGESTED_OPTIONS if given.get(name)}
    return _filter_suggestions(findings, lambda name: name not in given_names)


def remove_unsupported_advice(
    option_names: Container[str], findings: Iterable[Finding]
) -> list[Finding]:
    """Return `findings` without the suggestions that name an option outside `option_names`."""
    return _filter_suggestions(findings, lambda name: name in option_names)


def select_failures(findings: Iterable[Finding], strict: bool = False) -> list[Finding]:
    """Return the failed findings and, if `strict`, the warnings."""
    failure_statuses = ("fail", "warn") if strict else ("fail",)
    return [finding for finding in findings if finding.status in failure_statuses]


class Cause(_WithSuggestions):
    """A candidate cause of a finding, with a verdict on how well the evidence supports it."""

    code: str
    verdict: Literal["confirmed", "likely", "possible", "ruled out"]
    message: str
    evidence: str = ""
