"""Reading and writing models, with their weights streamed rather than held."""

from glufuse.files.placing import require_writable
from glufuse.files.reading import Loaded, load, load_bytes
from glufuse.files.writing import fits_inline, save, save_like

__all__ = ["Loaded", "fits_inline", "load", "load_bytes", "require_writable", "save", "save_like"]
