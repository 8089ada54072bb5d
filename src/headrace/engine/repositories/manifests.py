"""The manifests of the supervisors' apps, by the digest of their content."""

from hashlib import blake2b
from typing import Final

import msgspec

from headrace.database.transaction import Transaction
from headrace.policy.limits.manifest import AppManifest

DELETE_OTHER_MANIFESTS: Final = """
DELETE FROM headrace_manifests WHERE digest NOT IN (SELECT digest FROM bulk(:r, digest text))
"""

_manifest_cache: Final[dict[str, AppManifest]] = {}  # Keyed by content digest, so never stale.


def load_manifest(tx: Transaction, digest: str) -> AppManifest:
    if (manifest := _manifest_cache.get(digest)) is None:
        [(body,)] = tx.fetch_rows("SELECT body FROM headrace_manifests WHERE digest = :d", d=digest)
        if len(_manifest_cache) > 256:
            _manifest_cache.clear()
        manifest = _manifest_cache[digest] = msgspec.json.decode(body, type=AppManifest)
    return manifest


def store_manifest(tx: Transaction, manifest: AppManifest) -> str:
    """Store `manifest`, idempotently, and return its digest."""
    body = msgspec.json.encode(manifest, order="deterministic")
    digest = blake2b(body, digest_size=12).hexdigest()
    tx.execute(
        "INSERT INTO headrace_manifests VALUES (:digest, :body) ON CONFLICT DO NOTHING",
        digest=digest,
        body=body.decode(),
    )
    return digest
