"""The admission lock, which serializes admission and every change to an existing job's state."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate

from headrace.database.client import Client

if TYPE_CHECKING:
    from headrace.engine.transaction import AdmissionTransaction


def run_locked[**P, T](
    client: Client,
    operation: Callable[Concatenate[AdmissionTransaction, P], T],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Run `operation` under the admission lock, commit, and return its result.

    `client` may retry the transaction, so `operation` must have no side effect outside it.
    """
    # Imported here so that a program that only enqueues does not load it.
    from headrace.engine.transaction import AdmissionTransaction

    return client.run_transaction(
        "admission", lambda tx: AdmissionTransaction(tx).run_operation(operation, *args, **kwargs)
    )
