"""Self-contained HTML pages: the document, its style and embedded images."""

import base64
import io
from collections.abc import Iterable
from html import escape

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2330; background: #fff; max-width: 62em;
  margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.8em; border-bottom: 1px solid #d5d9e0 }
.headline { font-size: 1.25em; font-weight: 600 } .wide { overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; overflow-wrap: normal }
th, td { padding: .15em .7em; text-align: right }
th:first-child, td:first-child { text-align: left } tr { border-bottom: 1px solid #eceef2 }
.matrix td, .matrix th + th { text-align: center } .dense { font-size: 10px }
.dense td, .dense th { padding: 0 3px }
figure { display: inline-block; vertical-align: top; width: 144px; margin: 0 16px 14px 0;
  font-size: 13px }
figure img { width: 144px; height: 144px; object-fit: contain; image-rendering: pixelated }
small { color: #5b6472; word-wrap: break-word }
"""


def render_image(image: Figure | Image.Image, alt_text: str) -> str:
    buffer = io.BytesIO()
    (image.savefig if isinstance(image, Figure) else image.save)(buffer, format="png")
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(alt_text)}" src="data:image/png;base64,{encoded}">'


def render_pixels(pixels: np.ndarray, alt_text: str) -> str:
    """Return a thumbnail of the uint8 image `pixels`, of shape `(H, W, C)`."""
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    image.thumbnail((288, 288))
    return render_image(image, alt_text)


def render_page(title: str, body_lines: Iterable[str]) -> str:
    """Return a document that runs no script and loads no other file."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>"
    )
    return "\n".join([head, *filter(None, body_lines), "</body></html>\n"])
