"""Telling a mirror from a folder that has a manifest."""

import os
from dataclasses import replace

from rp2_utils.options.parsed import Options
from rp2_utils.reports import VerifyReport
from rp2_utils.storage.locate import DEMO, store_at
from rp2_utils.storage.manifests import has_manifest
from rp2_utils.verifying.manifest import verify_against_manifest
from rp2_utils.verifying.mirror import verify_mirror

_MOST_DEFAULT_WORKERS = 8


def verify(target: object, options: Options) -> VerifyReport:
    workers = options.workers or min(_MOST_DEFAULT_WORKERS, os.cpu_count() or 1)
    options = replace(options, workers=workers)
    is_packaged_demo = target == "demo" and not os.path.isdir("demo")
    store = store_at(DEMO if is_packaged_demo else target, options)
    if has_manifest(store):
        return verify_against_manifest(store, options)
    return verify_mirror(store, options)
