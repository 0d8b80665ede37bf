from npuloop.tools.bench import measure
from npuloop.tools.views import terminal


def test_a_figure_over_its_limit_says_so(capsys):
    figures = [measure.Figure("quick", 2, 1, 0.8), measure.Figure("large", 2048, 4096, 1.5, True)]
    terminal.console().print(measure.report(figures))
    _, quick, large = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert quick == "quick 2 s 1 s 0.50 0.8"
    assert large == "large 2 KiB 4 KiB 2.00 1.5 missed"
