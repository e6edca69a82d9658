"""A task that SmolLM2-135M often solves: finding one fact among three. Its wording is model-written."""

import random
import re
from typing import NamedTuple

_NAMES = ["Anna", "Ben", "Chloe", "David", "Emma", "Frank", "Grace", "Henry", "Lucy", "Paul", "Ruth", "Simon"]
_CITIES = ["Lisbon", "Oslo", "Cairo", "Lima", "Dublin", "Vienna", "Nairobi", "Toronto", "Seoul", "Madrid", "Perth"]
_JOBS = ["nurse", "pilot", "baker", "lawyer", "farmer", "dentist", "plumber", "teacher"]
_PETS = ["dog", "cat", "parrot", "rabbit", "hamster", "turtle"]
_FACTS = (
    ("{} lives in {}.", "Where does {} live?", _CITIES),
    ("{} works as a {}.", "What is {}'s job?", _JOBS),
    ("{} has a pet {}.", "What pet does {} have?", _PETS),
)


class Question(NamedTuple):
    prompt: str
    answer: str

    def is_solved_by(self, text: str) -> bool:
        """The first city, job or pet in the text must be the answer."""
        return re.findall(rf"\b(?:{'|'.join(_CITIES + _JOBS + _PETS)})\b", text)[:1] == [self.answer]


def questions(count: int) -> list[Question]:
    def question(chance: random.Random) -> Question:
        facts, asked = [], []
        for name, (fact, ask, values) in zip(chance.sample(_NAMES, 3), chance.sample(_FACTS, 3), strict=True):
            facts.append(fact.format(name, value := chance.choice(values)))
            asked.append((ask.format(name), value))
        ask, answer = chance.choice(asked)
        return Question(" ".join([*facts, ask]), answer)

    return [question(random.Random(seed)) for seed in range(count)]
