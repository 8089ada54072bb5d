"""What workers import. `headrace.django.worker:default` is the app of `TASKS["default"]`."""

import json
import logging
import os
import sys
from typing import Final

import django
from django.apps import apps
from django.conf import settings

from headrace.django.app import DjangoApp
from headrace.django.backend import get_backend

# `manage.py` may have changed the path, and workers do not run it.
PATH_VARIABLE: Final = "HEADRACE_DJANGO_PATH"


def __getattr__(alias: str) -> DjangoApp:
    if alias.startswith("__"):
        raise AttributeError(alias)
    if not apps.ready:
        inherited_path = json.loads(os.environ.get(PATH_VARIABLE, "[]"))
        sys.path[:] = dict.fromkeys([*inherited_path, *sys.path])
        django.setup()
    if not settings.LOGGING:
        # With DEBUG, Django's default handler would print each record beside the worker's own.
        logger = logging.getLogger("django")
        logger.handlers = [handler for handler in logger.handlers if handler.name != "console"]
    backend = get_backend(alias)
    backend.import_tasks()
    return backend.app
