"""What the demo shows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace import App
from headrace.cli.demo.provider import MAX_REQUESTS, TOKENS_PER_SECOND, ProviderStats
from headrace.cli.demo.traffic import TENANTS
from headrace.cli.formatting.limits import make_limits_table
from headrace.cli.formatting.terminal import make_bar, make_cell, make_field_table, make_table
from headrace.domain.limit_key import make_group_key

if TYPE_CHECKING:
    from rich.console import RenderableType

INTRODUCTION = (
    f"A stand-in for an LLM provider answers 429 past {MAX_REQUESTS} requests at once or "
    f"{TOKENS_PER_SECOND:,} tokens a second.\n"
    f'Three tenants share it. "noisy" came first, with {TENANTS["noisy"].backlog:,} jobs; '
    f"the others keep {TENANTS['small'].backlog} waiting."
)


def render_progress(app: App, stats: ProviderStats) -> Iterator[RenderableType]:
    names = [make_group_key("llm"), *[make_group_key(f"tenant:{name}") for name in TENANTS]]
    yield make_limits_table(map(app.limits, names))
    yield from render_report(stats)


def render_report(stats: ProviderStats) -> Iterator[RenderableType]:
    yield make_cell(f"What the provider counted in {stats.seconds:.0f} s", "bold underline")
    yield make_field_table(
        {
            "429 answers": make_cell(stats.refused, "red" if stats.refused else "green"),
            "most at once": f"{stats.peak_requests} of {MAX_REQUESTS} requests",
            "capacity used": f"{stats.capacity_used:.0%} of {TOKENS_PER_SECOND:,} tokens a second",
        }
    )
    rows = [
        [name, tenant.requests, tenant.tokens, f"{tenant.share:.0%}", make_bar(tenant.share, 30)]
        for name, tenant in stats.tenants.items()
    ]
    yield make_table(["tenant", ">requests", ">tokens", ">share", ""], rows)
