"""Django's settings, for the workload's database."""

from urllib.parse import urlsplit

from bench import harness

_url = urlsplit(harness.get_database_url())
_is_sqlite = _url.scheme == "sqlite"

INSTALLED_APPS = ["headrace.django"]
DATABASES = {
    "default": {
        "ENGINE": f"django.db.backends.{'sqlite3' if _is_sqlite else 'postgresql'}",
        "NAME": _url.path.removeprefix("/"),
        "HOST": _url.hostname,
        "PORT": _url.port,
        "USER": _url.username,
        "PASSWORD": _url.password,
        "OPTIONS": {"transaction_mode": "IMMEDIATE"} if _is_sqlite else {},
    }
}
TASKS = {
    "default": {
        "BACKEND": "headrace.django.Backend",
        "OPTIONS": {
            "imports": ["bench.systems.django.tasks"],
            "groups": {"customer:*": {"quota": {"cents": "1000000/month"}}},
        },
    }
}
