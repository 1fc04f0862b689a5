"""Receipts and screenshots with known values, drawn from a seed."""

import random
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFilter, ImageFont

_GOODS = "Coffee Bread Butter Cheese Apples Milk Honey Rice Pasta Soap Juice Eggs Flour Lemons"
_COUNTS = "Users Orders Visits Refunds Tickets Errors Downloads Reviews Sessions Invoices"
# Width, height and the size of the type.
_RECEIPTS = [
    *[(1000, 1400, 17), (320, 480, 14), (400, 500, 22), (480, 800, 16), (600, 900, 24)],
    *[(576, 1500, 20), (850, 1100, 13), (1240, 1754, 22), (1700, 2200, 28), (2250, 3000, 60)],
]
_SCREENS = [
    *[(500, 300, 12), (640, 480, 13), (800, 600, 14), (1024, 768, 12), (1280, 720, 16)],
    *[(1366, 768, 13), (1920, 1080, 15), (2560, 1440, 26), (750, 1334, 30), (1170, 2532, 44)],
]
_NUM_VALUES = 6


@dataclass(frozen=True)
class Document:
    image: Image.Image
    type_size: int
    values: dict[str, str]
    """By the question that asks for it alone."""
    question_for_all: str

    @property
    def questions(self) -> list[str]:
        return [*self.values, self.question_for_all]

    def score(self, replies: list[str]) -> tuple[int, int]:
        """How many values were read when asked for one by one, and when asked for together."""
        *each, together = (reply.replace(",", "") for reply in replies)
        values = self.values.values()
        return sum(map(str.__contains__, each, values)), sum(v in together for v in values)


def documents(seed: int) -> list[Document]:
    rng = random.Random(seed)
    receipts = [_receipt(rng, *sizes, is_photo=i % 3 == 2) for i, sizes in enumerate(_RECEIPTS)]
    return receipts + [_screen(rng, *sizes, is_dark=i % 2 == 1) for i, sizes in enumerate(_SCREENS)]


def _receipt(rng: random.Random, width: int, height: int, size: int, is_photo: bool) -> Document:
    image = Image.new("RGB", (width, height), "#d8d2c4" if is_photo else "white")
    goods = rng.sample(_GOODS.split(), _NUM_VALUES)
    prices = {name: f"{rng.randrange(105, 4000) / 100:.2f}" for name in goods}
    rows = [(name, f"${price}") for name, price in prices.items()]
    ink = "#45403a" if is_photo else "black"
    _write_rows(image, [("CORNER MARKET", ""), *rows], (width // 8, height // 8), size, ink)
    if is_photo:
        image = image.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="#6b4f35")
        image = image.filter(ImageFilter.GaussianBlur(size / 35))
    values = {f"What is the price of {name}?": price for name, price in prices.items()}
    return Document(image, size, values, "List every item with its price.")


def _screen(rng: random.Random, width: int, height: int, size: int, is_dark: bool) -> Document:
    paper, panel, ink = (
        ("#1e1f24", "#30323a", "#d5d8de") if is_dark else ("#fff", "#e8ecf2", "#222")
    )
    image = Image.new("RGB", (width, height), paper)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, width // 8, height), panel)
    draw.rectangle((0, 0, width, 3 * size), "#2457a7")
    draw.text((size, size), "Dashboard", "white", ImageFont.load_default(size))
    labels = rng.sample(_COUNTS.split(), _NUM_VALUES)
    rows = [(label, str(rng.randrange(1000, 99999))) for label in labels]
    _write_rows(image, rows, (width // 4, max(height // 4, 5 * size)), size, ink)
    values = {f"What is the number of {label}?": count for label, count in rows}
    return Document(image, size, values, "List every label with its number.")


def _write_rows(
    image: Image.Image, rows: list[tuple[str, str]], corner: tuple[int, int], size: int, ink: str
) -> None:
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    for index, row in enumerate(rows):
        for column, text in enumerate(row):
            place = (corner[0] + 9 * size * column, corner[1] + 2 * size * index)
            draw.text(place, text, ink, font)
