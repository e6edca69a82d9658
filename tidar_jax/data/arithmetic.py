"""Arithmetic word problems for the quickstart, from the model-written templates in `arithmetic.txt`.

A drafter learns from the base model's answers, so what matters here is variety of wording and structure.
"""

import random
from importlib import resources

# A template may use {name}, and {name2} and {name3} for others of the same kind.
_WORDS = {
    "name": "Aisha Bruno Carmen Dmitri Elena Farid Greta Hassan Imani Jonas Keiko Liam Maya Noor Oscar Priya Rosa "
    "Stefan Tessa Umar Vera Wesley Yusuf Zoe Anna Ben Chloe David Emma Frank Grace Henry Lucy Paul Ruth Simon",
    "things": "marbles stickers pencils postcards shells buttons coins stamps balloons notebooks candles books",
    "food": "muffins apples oranges cookies dumplings peaches eggs pies sandwiches tomatoes bagels plums",
    "item": "jacket lamp bicycle backpack kettle guitar tent watch desk printer helmet blanket",
    "animals": "goats hens rabbits sheep ducks horses geese cows",
    "place": "library museum market station harbor stadium park theater",
    "box": "crate basket bag carton tray jar",
    "color": "red blue green yellow white black",
}
_NUMBERS = {
    "few": range(2, 7),
    "some": range(7, 16),
    "many": range(20, 60, 2),
    "lots": range(120, 900, 20),
    "percent": range(10, 45, 5),
}


def problems(count: int, seed: int) -> list[str]:
    """Every template is used once before any is used again."""
    templates = resources.files(__package__).joinpath("arithmetic.txt").read_text(encoding="utf-8").splitlines()
    generator = random.Random(seed)
    generator.shuffle(templates)
    choices: dict[str, list[str]] = {kind: words.split() for kind, words in _WORDS.items()}
    choices |= {kind: [str(number) for number in numbers] for kind, numbers in _NUMBERS.items()}

    def fill(template: str) -> str:
        drawn = {kind: generator.sample(options, 3) for kind, options in choices.items()}
        return template.format(**{kind + tag: drawn[kind][i] for kind in drawn for i, tag in enumerate(("", "2", "3"))})

    return [fill(templates[index % len(templates)]) for index in range(count)]
