from hypothesis import given, settings
from hypothesis import strategies as st

from jgemma.decode.reply import StopStrings


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_text_ends_before_the_first_stop_and_is_held_only_while_in_doubt(pieces, stops):
    watcher, text, shown = StopStrings(stops), "", ""
    for piece in pieces:
        text, shown = text + piece, shown + watcher.push(piece)
        starts = [text.index(stop) for stop in stops if stop in text]
        assert watcher.found == bool(starts)
        if starts:
            assert shown == text[: min(starts)]
            return
        assert shown + watcher.held == text
        assert not watcher.held or any(stop.startswith(watcher.held) for stop in stops)
