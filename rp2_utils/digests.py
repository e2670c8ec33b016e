"""Short digests of JSON values, which name stored work."""

import hashlib
import json


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
