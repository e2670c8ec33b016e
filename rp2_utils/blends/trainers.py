"""A blend as the arguments of a trainer that reads the files itself."""

from rp2_utils.blends import for_megatron, for_nanotron
from rp2_utils.blends.blend import Blend, Weighted
from rp2_utils.blends.token_files import MEGATRON
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.storage.locate import scheme_of


def for_trainer(trainer: str, parts: Weighted, options: Options) -> tuple[Blend, int, str]:
    """The blend, the number of items in the trainer's run of it, and the text to paste."""
    for part, _ in parts:
        if part.masks:
            raise UsageError(
                f"{part.name} has loss masks, such as {min(part.masks)}, which {trainer} would "
                "ignore. Use TokenDataset, which applies them, or move them out to do without."
            )
        if part.format != trainer:
            raise UsageError(
                f"{part.name} is in the {part.format} format, which {trainer} does not read. "
                f"Make it again in the {trainer} format (--format {trainer}), in another DEST."
            )
        if (scheme := scheme_of(part.store.label)) not in ("", "s3"):
            raise UsageError(
                f"{part.name} is on {scheme}://, and {trainer} is made to read folders and s3://. "
                "Copy it to one of those, or mount the bucket and give the folder."
            )
    arguments = for_megatron.arguments if trainer == MEGATRON else for_nanotron.arguments
    return arguments(parts, options)
