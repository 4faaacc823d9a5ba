import pytest
from PIL import Image
from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt.cli import main


@pytest.mark.parametrize("out", ["film.gif", "film.webp"])
def test_a_film_is_made_with_no_display(out, monkeypatch, capsys):
    monkeypatch.delenv("DISPLAY", raising=False)
    train(ft.DQN(hidden=(4,)), "Acrobot-v1", 1, out="run")
    assert main(["watch", "run", "--out", out, "--max-steps", "12"]) == 0
    assert "earns -12.0" in capsys.readouterr().out
    with Image.open(out) as film:
        assert (film.size, film.n_frames > 6) == ((480, 480), True)


def test_an_environment_that_draws_nothing_is_refused():
    with pytest.raises(ft.InputError, match="render_mode='rgb_array'"):
        ft.watch(train(Tally(), Counter, 1), Counter, out="film.gif")
