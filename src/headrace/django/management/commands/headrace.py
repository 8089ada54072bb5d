"""`manage.py headrace`."""

import json
import os
import sys
from argparse import REMAINDER, ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS

from headrace.cli import main
from headrace.django import get_app
from headrace.django.worker import PATH_VARIABLE


class Command(BaseCommand):
    help = "Runs a Headrace command, such as `work` or `status`, on this project's database."
    # System checks import task modules that workers do not, whose jobs would then be claimed.
    requires_system_checks: Any = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--backend", default=DEFAULT_TASK_BACKEND_ALIAS, help="One of TASKS.")
        parser.add_argument("arguments", nargs=REMAINDER, help="The command and its flags.")

    def handle(self, *, backend: str, arguments: list[str], **options: Any) -> None:
        # Django has already applied these flags, in any position.
        argv = [arg for arg in arguments if not arg.startswith(("--settings=", "--pythonpath="))]
        if argv[:1] in (["work"], ["check"]):  # The commands that take MODULE:APP.
            argv.insert(1, f"headrace.django.worker:{backend}")
        os.environ["HEADRACE_URL"] = get_app(backend).client.database.url
        os.environ[PATH_VARIABLE] = json.dumps(sys.path)
        try:
            main(argv, prog_name="manage.py headrace")
        except SystemExit as exit:
            if exit.code:  # Success returns, for `call_command`.
                raise
