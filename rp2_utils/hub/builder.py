"""The builder, under the name by which earlier loading scripts import it."""

from rp2_utils.loading.builder import RedPajamaV2Builder

__all__ = ["RedPajamaV2Builder"]
