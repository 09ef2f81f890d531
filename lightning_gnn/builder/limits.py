"""Sizes far beyond real use. Input that exceeds one is refused before memory is taken for it."""

RECORD_BYTES = 1 << 28  # of one TFRecord, or one line
FEATURE_WIDTH = 1 << 20  # numbers in one row of a feature
CATEGORIES = 1 << 14  # of one categorical column
DOCUMENT_BYTES = 1 << 22  # of a spec or another YAML file
DOCUMENT_DEPTH = 32
DOCUMENT_VALUES = 1 << 18  # with every alias expanded
ARCHIVE_ENTRIES = 100_000
ARCHIVE_RATIO = 500  # unpacked over packed bytes, beyond the first gigabyte
NODES = 1 << 40  # that an imported dataset may declare
