"""The name under which `named_files` imports the check for an output of ours."""

from rp2_utils.test_sets.files import holds_our_work

__all__ = ["holds_our_work"]
