"""Random English sentences from a small vocabulary that covers the language's phones."""

import random

WORDS = {
    "determiner": "the the a this that each every another her our your one",
    "adjective": "bright quiet heavy young yellow purple thin smooth rough usual huge cheerful gentle noisy brown "
    "shy wooden foolish early round large good strange cold proud azure",
    "noun": "farmer judge child teacher sailor mother king boy girl doctor mouse goat sheep zebra bird wolf "
    "neighbor thief nurse singer cook giant",
    "thing": "bridge garden window treasure basket engine mountain river book chair coin shoe house village ship "
    "orange hammer feather jacket path toy garage cheese lamp",
    "verb": "found carried watched painted pushed chose measured washed bought joined moved showed took enjoyed "
    "reached visited threw pulled gave heard touched",
    "preposition": "near behind under beside above with through across before without from around",
    "adverb": "slowly today again twice yesterday softly outside now rarely there soon",
    "conjunction": "and but while because when although so",
}
CLAUSES = (
    "determiner noun verb determiner thing",
    "determiner adjective noun verb determiner thing adverb",
    "determiner noun verb determiner adjective thing",
    "adverb determiner noun verb determiner adjective noun",
    "determiner noun verb determiner thing preposition determiner adjective thing",
    "preposition determiner thing determiner adjective noun verb determiner thing",
)


def make_sentence(rng: random.Random) -> str:
    """One or two clauses in lower case, with a comma between them."""
    pattern = " , conjunction ".join(rng.choices(CLAUSES, k=rng.randint(1, 2)))
    words = [rng.choice(WORDS[slot].split()) if slot in WORDS else slot for slot in pattern.split()]
    for place, word in enumerate(words[:-1]):
        if word == "a" and words[place + 1][0] in "aeio":
            words[place] = "an"
    return " ".join(words).replace(" ,", ",")
