"""The loading script, for `datasets` 2.21 and 3. It needs the rp2_utils package.

    datasets.load_dataset("RedPajama-Data-V2.py", "default", dedupe=True, trust_remote_code=True)

Give the path of this file, not of its folder. On `datasets` 4 and later, which refuse scripts,
call `rp2_utils.load_dataset` with the same arguments.
"""

from rp2_utils.loading.builder import RedPajamaV2Builder


class RedPajamaV2(RedPajamaV2Builder):
    """RedPajama-Data-V2, with every file checked and every join made by id."""
