"""RapidOCR finds, turns and reads two lines of text, with three models."""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

image = Image.new("RGB", (480, 320), "white")
ImageDraw.Draw(image).text(
    (20, 60), "Engines all the way\nInvoice 2048", "black", ImageFont.load_default(40), spacing=40
)
result = RapidOCR(params={"Det.limit_side_len": 320})(np.array(image))
assert result.txts == ("Engines all the way", "Invoice 2048"), result.txts
np.savez(sys.argv[1], boxes=result.boxes, scores=result.scores)
