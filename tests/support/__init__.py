"""What the tests share. Workers import this package too, so its top level stays light."""

from support.waiting import assert_remains_true, wait_until

__all__ = ["assert_remains_true", "wait_until"]
