"""Bearer tokens and signed browser sessions."""

import hmac
import os
import re
import secrets
from dataclasses import dataclass
from typing import Final, Literal

from headrace.domain.errors import InvalidValue

type Role = Literal["admin", "read", "send"]

SESSION_SECONDS: Final = 7 * 86_400
TOKEN_ENV_VARS: Final[dict[Role, str]] = {
    "admin": "HEADRACE_TOKEN",
    "read": "HEADRACE_READ_TOKEN",
    "send": "HEADRACE_SEND_TOKEN",
}

_SESSION_CLAIM = re.compile(r"(admin|read)\.([0-9]{1,12})\.([0-9a-f]{32})")


@dataclass(frozen=True, slots=True)
class Caller:
    role: Role
    session: str = ""  # The session id, if the caller is a browser.
    csrf_token: str = ""  # A browser must send it with every POST.

    def has_role(self, required_role: Role) -> bool:
        return self.role in ("admin", required_role)


class Tokens:
    """The token of each role: the argument if given, else the role's environment variable."""

    def __init__(self, admin: str | None, read: str | None, send: str | None) -> None:
        arguments: dict[Role, str | None] = {"admin": admin, "read": read, "send": send}
        self._tokens: dict[Role, bytes] = {}
        for role, variable in TOKEN_ENV_VARS.items():
            # A secret that came from a file often ends in a newline.
            if token := (arguments[role] or os.environ.get(variable, "")).strip():
                if not re.fullmatch(r"[!-~]+", token):
                    raise InvalidValue(
                        f"The {role} token (${variable}) must be ASCII with no spaces, "
                        "because it is sent in an HTTP header."
                    )
                self._tokens[role] = token.encode()
        if "admin" not in self._tokens:
            raise InvalidValue("The server needs a token: pass token=, or set $HEADRACE_TOKEN.")
        if len(set(self._tokens.values())) < len(self._tokens):
            raise InvalidValue(
                "The admin, read and send tokens must all differ, "
                "or one would have the rights of another."
            )

    def authenticate_token(self, token: str) -> Caller | None:
        candidate = token.strip().encode(errors="replace")
        for role, expected in self._tokens.items():
            if hmac.compare_digest(candidate, expected):
                return Caller(role)
        return None

    def create_session(self, role: Role, now: float) -> str:
        """Return a cookie value signed with the role's token, which every replica can verify."""
        claim = f"{role}.{int(now) + SESSION_SECONDS}.{secrets.token_hex(16)}"
        return f"{claim}.{self._sign_text(role, claim)}"

    def authenticate_session(self, cookie: str, now: float) -> Caller | None:
        """Return the caller, or None if `cookie` is malformed, expired or wrongly signed."""
        claim, _, signature = cookie.rpartition(".")
        match = _SESSION_CLAIM.fullmatch(claim)
        if match is None or int(match[2]) < now:
            return None
        role: Role = "admin" if match[1] == "admin" else "read"
        if role in self._tokens and compare_secrets(signature, self._sign_text(role, claim)):
            return Caller(
                role, session=match[3], csrf_token=self._sign_text(role, f"proof of {claim}")
            )
        return None

    def _sign_text(self, role: Role, text: str) -> str:
        return hmac.digest(self._tokens[role], text.encode(), "sha256").hex()


def compare_secrets(actual: str, expected: str) -> bool:
    """Compare in constant time, as bytes because `compare_digest` rejects non-ASCII `str`."""
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode())
