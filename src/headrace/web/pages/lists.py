"""Shared by the job list and the run list."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.app.records import Glance
from headrace.domain.errors import InvalidValue
from headrace.web.render import View


def build_list_view(
    template: str,
    load_page: Callable[[Any], Glance[Any]],
    filters: Mapping[str, Any],
    **values: Any,
) -> View:
    """Call `load_page(filters)`. An invalid filter gives status 400, with the error by its form.

    A name may end in a space, so `filters` are stripped only if they match nothing as typed.
    """
    try:
        listing, filter_error = load_page(filters), None
    except InvalidValue as error:
        listing, filter_error = Glance([], None), str(error)
    stripped = {
        name: value.strip() or None if type(value) is str else value
        for name, value in filters.items()
    }
    if not listing.found and stripped != filters:
        return build_list_view(template, load_page, stripped, **values)
    view = View(template, listing=listing, filters=filters, filter_error=filter_error, **values)
    view.status = 400 if filter_error else 200
    return view
