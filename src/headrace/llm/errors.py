"""The errors of model calls. No message contains a prompt or a key."""

from headrace.domain.errors import Fail, InvalidValue


class UnboundedCall(InvalidValue, Fail):
    """A limit on money could not be enforced for the request, so it was not sent."""


class OutputTruncated(Fail):
    """The reply reached a maximum output that Headrace had set, not the caller."""
