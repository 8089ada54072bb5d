from contextlib import ExitStack, closing

import pytest

from headrace import App
from support.fake_supervisor import FakeSupervisor


@pytest.fixture
def create_app(url):
    """Each call is one version of an app, on the test's database."""
    with ExitStack() as stack:

        def create_app(name="shop", **options):
            app = stack.enter_context(closing(App(url, name=name, **options)))
            # On SQLite, a fake supervisor of another version holds no file lock.
            app.client.database.is_supervisor_dead = lambda id, lease_expired: False
            return app

        yield create_app


class AppSupervisor(FakeSupervisor):
    """A `FakeSupervisor` that runs the declarations of `app`."""

    def __init__(self, app):
        super().__init__(app.client, app.registry.build_manifest())
        self.app = app
        self.run_cycle(0, expected_claim_count=0)

    def run_cycle(self, free_slots, **fields):
        fields["build_spec"] = self.app.registry.build_declared_spec
        return super().run_cycle(free_slots, **fields)

    def claim_jobs(self, free_slots=100):
        """Run enough cycles to update and claim a small backlog, and return the claimed jobs."""
        jobs = []
        for _ in range(4):
            jobs += self.run_cycle(free_slots - len(jobs)).jobs
        return jobs

    def stop(self):
        self.finish_jobs(self.held)
        self.run_cycle(0, deregister=True)


@pytest.fixture
def start_supervisor():
    return AppSupervisor
