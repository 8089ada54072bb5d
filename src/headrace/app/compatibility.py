"""The `App` method that checks stored work against the app's code before a deploy."""

from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from headrace.database.client import Client
from headrace.tasks.app_core import AppCore, make_async

if TYPE_CHECKING:
    from headrace.tasks.compatibility import Incompatibility


class Compatibility(AppCore):
    def check_compatibility(self) -> list[Incompatibility]:
        """Return the unfinished work that deploying this code would break or strand.

        It replays every unfinished run, checks waiting jobs against the tasks' signatures and
        names, and checks that each assigned plan and needed consumer remains. It writes nothing.
        """
        from headrace.messaging.compatibility import list_stranded_messages
        from headrace.tasks.compatibility import list_incompatibilities
        from headrace.workflows.compatibility import find_broken_runs

        with closing(Client(self.client.database, migrate=False)) as client:
            client.ensure_schema()  # Raises where `self.client` would migrate.
        self.registry.validate_references()
        return [
            *list_incompatibilities(self, partial(find_broken_runs, self)),
            *self.client.run_read(list_stranded_messages, self.registry.build_local_manifest()),
        ]

    acheck_compatibility = make_async(check_compatibility)
