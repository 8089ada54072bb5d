"""`App`, the public facade, composed of one mixin for each topic."""

from headrace.app.compatibility import Compatibility
from headrace.app.failures import Failures
from headrace.app.features import FEATURES, create_event_source, create_step_submitter
from headrace.app.jobs import Jobs
from headrace.app.messages import Messages
from headrace.app.monitoring import Monitoring
from headrace.app.quotas import Quotas
from headrace.app.runs import Runs
from headrace.app.schedules import Schedules
from headrace.app.tasks import Tasks
from headrace.app.workers import Workers
from headrace.engine.features import register_features
from headrace.tasks.events import register_event_source
from headrace.tasks.submit import register_step_submitter

register_features(FEATURES)
register_step_submitter(create_step_submitter)
register_event_source(create_event_source)


class App(
    Tasks, Messages, Quotas, Jobs, Runs, Schedules, Workers, Failures, Monitoring, Compatibility
):
    """Declares tasks and limits, and connects them to a database.

    `url` defaults to `$HEADRACE_URL`, and then to `sqlite:///headrace.db`. The app connects on
    first use, and is safe to share across threads, event loops and `fork`.
    """
