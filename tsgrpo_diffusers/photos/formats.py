"""File formats by suffix."""

FORMATS = {
    **dict.fromkeys([".jpg", ".jpeg", ".jpe", ".jfif"], "jpeg"),
    **dict.fromkeys([".tif", ".tiff"], "tiff"),
    **dict.fromkeys([".heic", ".heif", ".hif"], "heic"),
    ".png": "png",
    ".webp": "webp",
    ".avif": "avif",
    ".bmp": "bmp",
}
"""The image formats that can be written. A file's content, not its suffix, selects the decoder."""
RAW_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos"),
    *(".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
}
VIDEO_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}

# Unsupported files are listed too, so that they are refused by name instead of skipped.
IMAGE_SUFFIXES = {*FORMATS, *RAW_SUFFIXES, ".gif", ".jxl", ".jp2", ".exr", ".psd", ".mpo"}
VIDEO_SUFFIXES = {*VIDEO_FORMATS, ".3gp", ".avi", ".m2ts", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}
