"""Other answers than the usual one, which a prompt picks with `[text=NAME]`.

They are cut roughly as a byte-pair tokenizer cuts, so the bytes in a token vary, from one token
to the next and from one passage to another.
"""

import re

# Part of a word, two Chinese characters, one digit, a little punctuation, or an indent.
_TOKEN = re.compile(r" ?[A-Za-z]{1,7}|[\u4e00-\u9fff]{1,2}|\d| ?[^\w\s]{1,2}|\s+|.")
_TEXTS = {
    "prose": (
        " The ferry left at dawn, and by noon we could no longer see the coast. A woman at the rail"
        " told us that she had made this crossing every spring since childhood; it was, she said,"
        " the only time of the year when nobody could ask her for anything."
    ),
    "code": (
        "def median(xs: list[float]) -> float:\n    xs = sorted(xs)\n    n = len(xs)\n"
        '    if n == 0:\n        raise ValueError("no data")\n'
        "    return (xs[n // 2] + xs[(n - 1) // 2]) / 2\n\n"
    ),
    "figures": "| 2024-03-17 | rent | 18,250.75 | 0.4% |\n| 2024-03-18 | tea | 31.20 | 12% |\n",
    "chinese": "渡船在黎明时分离开港口。到了中午我们已经看不见海岸了。她说每年春天都会走这条航线。",
}
PASSAGES = {name: tuple(_TOKEN.findall(text)) for name, text in _TEXTS.items()}
