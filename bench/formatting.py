"""Figures and target results as text, for the terminal and for the docs."""

from collections import Counter

from bench.model import Figures, Report, TargetResult


def format_number(value: float) -> str:
    """Three significant digits, which is already more than a benchmark repeats."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def format_figures(measured: Figures) -> str:
    return ", ".join(f"{label}: {format_number(value)}" for label, value in measured.items())


def format_bound(result: TargetResult) -> str:
    return f"{result.bound} {format_number(result.limit)}{'' if result.reference is None else 'x'}"


def format_measurement(result: TargetResult) -> str:
    value, reference = result.value, result.reference
    if value is None:
        return "no figure"
    if reference is None:
        return f"{format_number(value)} ({result.label})"
    ratio = f"{format_number(value / reference)}x " if reference else ""
    return f"{ratio}({result.label}: {format_number(value)} against {format_number(reference)})"


def format_summary(report: Report) -> str:
    lines = [
        f"{result.outcome.upper():<13}{result.text}"
        + (
            ""
            if result.value is None
            else f": {format_measurement(result)}, needs {format_bound(result)}"
        )
        for result in report.target_results
    ]
    lines += [f"{'FAILED':<13}{name}" for name in report.failures]
    counts = Counter(result.outcome for result in report.target_results)
    lines.append(
        f"\nTargets: {counts['met']} met, {counts['missed']} missed, {counts['not measured']} not "
        f"measured. {len(report.failures)} failed to run. {report.seconds:.0f} s."
    )
    if report.scale != 1:
        lines.append(f"The sizes were scaled by {report.scale:g}; the targets are meant for 1.")
    return "\n".join(lines)
