"""Reading and writing models, with their weights streamed rather than held."""

from glufuse.files.reading import Loaded, load, load_bytes
from glufuse.files.writing import require_writable, save, save_like

__all__ = ["Loaded", "load", "load_bytes", "require_writable", "save", "save_like"]
