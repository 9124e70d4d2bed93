"""The largest inputs that are read. Each is checked before the work that it would cause."""

from rpe_jax._errors import UsageError
from rpe_jax._memory import size_text

PIXELS = 175_000_000  # in one image; just under the size at which Pillow refuses
TOKENS = 100_000  # in one example
ARCHIVE_BYTES = 32 * 2**30  # an .npz file, unpacked
TEXT_BYTES = 2**30  # a text file, a workbook or a folder of them, unpacked
CELLS = 200_000_000  # in a Parquet file or a DataFrame
FILES = 1_000_000  # in a folder of tables or molecules
TOKEN_BYTES = 8 * 2**30  # tokens are held in memory
CORPUS_BYTES = 16 * 2**30  # the files of a language model's text, which is never in memory whole
WINDOWS = 2**28  # of that text; each takes about 20 bytes of memory
VOCABULARY = 2**20  # ids
CATEGORIES = 1_000  # in one column


def require_token_memory(size: int, what: str, advice: str) -> None:
    """Refuse arrays of tokens that would take this many bytes, if that is above the limit."""
    if size > TOKEN_BYTES:
        raise UsageError(f"{what} would take {size_text(size)}, and the limit is {size_text(TOKEN_BYTES)}. {advice}")
