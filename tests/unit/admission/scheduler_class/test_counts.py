"""The class's memory of what the engine did for recent calls."""

from fairgate.admission.scheduler_class import MAX_REMEMBERED, Count, Counts, total_counts


def run(counts, key, *sequences):
    for sequence in sequences:
        counts.begin(key)
        counts.end(key, sequence)
    return counts.look_up(key)


def test_a_call_is_added_up_over_ranks_with_each_prompt_once():
    first = run(Counts(), "k", Count("a", 40, 16, 3), Count("b", 0, 32, 0))
    second = run(Counts(), "k", Count("a", 40, 32, 5), Count("c", 7, 0, 0))
    total = total_counts([first, [], second], shows_cached=True)
    assert total == {"counts": {"read": 47, "cached": 16, "written": 8}}
    assert total_counts([first, None], shows_cached=True) == {"counts": None}
    assert total_counts([[], []], shows_cached=True) == {"counts": None}


def test_the_oldest_calls_are_forgotten_but_no_part_of_an_open_one():
    counts, one = Counts(), Count("a", 1, 0, 1)
    run(counts, "open", one)
    counts.begin("open")
    for number in range(MAX_REMEMBERED + 1):
        run(counts, str(number), one)
    assert [counts.look_up(key) for key in ("0", "1", "open")] == [[], [one], None]
    counts.end("open", one)
    assert counts.look_up("open") == [one, one]
