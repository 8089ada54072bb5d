"""Extracts the Python examples from Markdown pages, and runs them.

The `python` blocks of a page form one script, `tasks.py`, which runs in an empty folder with an
empty SQLite database, and with the OpenAI and Anthropic SDKs directed to a fake provider. An HTML
comment on the line before a block changes that:

    <!-- new script -->    this block starts another script
    <!-- with workers -->  the blocks so far are `tasks.py`; this one and those after it import its
                           names, and run while `headrace work tasks:app` does
    <!-- fragment -->      this block cannot stand alone, and is only compiled

Code between a line `<!-- python` and a line `-->` is a block that readers do not see.
"""

import ast
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field

import pytest

from headrace.llm.fake_provider import FakeProvider
from headrace.llm.fake_provider.environment import build_sdk_environment
from support.waiting import WAIT_TIMEOUT

BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>new script|with workers|fragment) -->\n+)?"
    r" *(?:```python\n(?P<shown>.*?)^ *```|<!-- python\n(?P<hidden>.*?)^ *-->)",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Script:
    tasks: list[str] = field(default_factory=list)
    client: list[str] = field(default_factory=list)
    fragments: list[str] = field(default_factory=list)


def collect_scripts(pages):
    """Yield one pytest parameter for each script in `pages`."""
    for page in pages:
        scripts = []
        for block in BLOCK.finditer(page.read_text()):
            code = textwrap.dedent(block["shown"] or block["hidden"])
            if not scripts or block["mark"] == "new script":
                scripts.append(Script())
            script = scripts[-1]
            if block["mark"] == "fragment":
                script.fragments.append(code)
            elif block["mark"] == "with workers" or script.client:
                script.client.append(code)
            else:
                script.tasks.append(code)
        for number, script in enumerate(scripts, 1):
            yield pytest.param(script, id=f"{page.name}-{number}")


def run_script(script, project):
    for code in script.fragments:
        ast.parse(code)
    reader = project()
    main = reader.directory / "tasks.py"
    main.write_text("\n".join(script.tasks))
    with FakeProvider() as provider:
        env = build_sdk_environment(provider)
        if script.client:
            reader.spawn_command("work", "tasks:app", env=env)
            main = reader.directory / "client.py"
            main.write_text("\n".join(["from tasks import *", *script.client]))
        process = subprocess.run(
            [sys.executable, main],
            cwd=reader.directory,
            env=reader.build_environment(env),
            capture_output=True,
            text=True,
            timeout=WAIT_TIMEOUT,
        )
    assert process.returncode == 0, process.stderr
