"""`headrace usage`."""

import csv
import io
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import cast

import click
from msgspec.structs import asdict

from headrace import App, Usage
from headrace.app.records import USAGE_DIMENSIONS, Prices, UsageDimension
from headrace.cli.formatting.terminal import make_table, print_json, print_line, print_renderables
from headrace.cli.options import SINCE, ParsedType, convert_usage_errors, json_option, pass_app
from headrace.domain.errors import InvalidValue
from headrace.domain.validation import escape_unprintable, format_value, suggest_name

type Totals = dict[tuple[str, ...], Usage]


def _parse_price(text: str, label: str) -> Decimal:
    try:
        if 0 <= (price := Decimal(text)) < 10**12:
            return price
    except InvalidOperation:
        pass
    raise InvalidValue(
        f"{label} must be a number from 0, such as 0.40. It is {format_value(text)}."
    )


def _parse_meter_price(text: str, label: str) -> tuple[str, Decimal]:
    meter, _, price = text.rpartition("=")
    if not meter.strip():
        raise InvalidValue(f"{label} must be such as cents=0.01. It is {format_value(text)}.")
    return meter.strip(), _parse_price(price, "The price")


PRICE = ParsedType("price", _parse_price)
METER_PRICE = ParsedType("meter=price", _parse_meter_price)


@click.command()
@click.option(
    "--by",
    metavar=f"[{'|'.join(USAGE_DIMENSIONS)}]",
    multiple=True,
    default=["task"],
    help="Default: task. Repeat it, or use commas, for several.",
)
@click.option("--group", metavar="NAME", help='Only this group, or a pattern such as "tenant:*".')
@click.option("--since", type=SINCE, help='A duration such as "30d", or a time. Default: always.')
@click.option("--until", type=SINCE, help="Likewise. That time itself is excluded. Default: now.")
@click.option("--price", type=METER_PRICE, multiple=True, help="The price of 1 of a meter.")
@click.option("--price-per-million", type=PRICE, help="The price of a million invocations.")
@click.option("--price-per-cpu-second", type=PRICE, help="The price of one second of CPU time.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@json_option
@pass_app()
def usage(
    app: App,
    by: tuple[str, ...],
    group: str | None,
    since: datetime | float | None,
    until: datetime | float | None,
    price: tuple[tuple[str, Decimal], ...],
    price_per_million: Decimal | None,
    price_per_cpu_second: Decimal | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show what jobs have used, and with prices, the bill.

    \b
      headrace usage --by group --group 'tenant:*' --price cents=0.01 --csv \\
        --since 2027-01-01T00:00Z --until 2027-02-01T00:00Z
    """
    if as_csv and as_json:
        raise click.UsageError("Give either --csv or --json.")
    dimensions = cast(tuple[UsageDimension, ...], tuple(",".join(by).split(",")))
    with convert_usage_errors():
        totals = app.usage(dimensions, since, until=until, group=group)
        _validate_priced_meters([meter for meter, _ in price], totals)
    prices = None
    if price or price_per_million is not None or price_per_cpu_second is not None:
        prices = Prices(
            price_per_million or Decimal(0), price_per_cpu_second or Decimal(0), dict(price)
        )
    if as_csv:
        _print_csv(dimensions, totals, prices)
    elif as_json:
        _print_json(dimensions, totals, prices)
    elif totals:
        _print_table(dimensions, totals, prices)
    else:
        print_line("No job in a group has run." if "group" in dimensions else "No job has run.")


def _validate_priced_meters(priced: list[str], totals: Totals) -> None:
    """Reject a price that is repeated or misspelled, since the bill would be wrong."""
    used = {meter for total in totals.values() for meter in total.cost}
    for meter in priced:
        if priced.count(meter) > 1:
            raise InvalidValue(f"--price names the meter {format_value(meter)} twice.")
        if meter not in used and (hint := suggest_name(meter, used.difference(priced), 0.75)):
            raise InvalidValue(f"No job used the meter {format_value(meter)} of --price.{hint}")


def _print_json(by: Sequence[str], totals: Totals, prices: Prices | None) -> None:
    """Print an object by name, or for several dimensions a list of rows."""
    rows = {
        key: asdict(used) | ({"bill": float(prices.compute_bill(used))} if prices else {})
        for key, used in totals.items()
    }
    if len(by) == 1:
        print_json({name: row for (name,), row in rows.items()})
    else:
        print_json([dict(zip(by, key, strict=True)) | row for key, row in rows.items()])


def _print_csv(by: Sequence[str], totals: Totals, prices: Prices | None) -> None:
    meters = sorted(
        {meter for used in totals.values() for meter in used.cost}.union(
            prices.per_meter if prices else ()
        )
    )
    header = [*by, "invocations", "failures", "wall_seconds", "cpu_seconds"]
    header += [name for meter in meters for name in (meter, f"estimated_{meter}")]
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    writer.writerow(map(_escape_cell, [*header, "bill"] if prices else header))
    for key, used in sorted(totals.items()):
        row: list[object] = [*map(_escape_cell, key), used.invocations, used.failures]
        row += [Decimal(f"{seconds:.6f}") for seconds in (used.wall_seconds, used.cpu_seconds)]
        row += [cost.get(meter, 0) for meter in meters for cost in (used.cost, used.estimated_cost)]
        writer.writerow([*row, prices.compute_bill(used)] if prices else row)
    click.echo(output.getvalue().encode(), nl=False)


def _escape_cell(text: str) -> str:
    """Prefix an apostrophe to what a spreadsheet could read as a formula, a number or a date."""
    is_text = not text or text[0].isalpha() or text[0] == "_"
    return escape_unprintable(text if is_text else f"'{text}")


def _print_table(by: Sequence[str], totals: Totals, prices: Prices | None) -> None:
    bills = {key: prices.compute_bill(used) for key, used in totals.items()} if prices else {}
    rows = [_make_row(key, used, bills.get(key)) for key, used in totals.items()]
    # A job counts in each of its groups, so a total by group would count it twice.
    if len(totals) > 1 and "group" not in by:
        total = Usage()
        for used in totals.values():
            total.add(used)
        label = ["(total)", *[""] * (len(by) - 1)]
        rows.append(_make_row(label, total, sum(bills.values(), Decimal(0)) if prices else None))
    headers = [*by, ">invocations", ">failures", ">wall seconds", ">cpu seconds", "cost"]
    print_renderables(make_table([*headers, ">bill"] if prices else headers, rows))


def _make_row(key: Sequence[str], used: Usage, bill: Decimal | None) -> list[object]:
    cost = ", ".join(f"{total:,} {meter}" for meter, total in sorted(used.cost.items()))
    times = (f"{used.wall_seconds:,.3f}", f"{used.cpu_seconds:,.3f}")
    row: list[object] = [*key, used.invocations, used.failures, *times, cost]
    return row if bill is None else [*row, f"{bill:,}"]
