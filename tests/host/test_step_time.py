import re

from host import call_time, step_time


def test_the_script_reports_every_row(comfy, capsys):
    step_time.main(comfy, tiny=True)
    printed = capsys.readouterr().out
    for row in ("stock", "fast", "accurate"):
        times = re.findall(rf"^  {row} +([\d.]+) ms", printed, re.MULTILINE)
        assert len(times) == 2 and all(float(time) > 0 for time in times), row
    assert re.search(r"timer, 2 pairs of runs: [+-][\d.]+% of a step", printed)
    assert re.findall(r"(\d+) probes: .* in (\d+) INT8 calls", printed) == [("10", "100"), ("20", "200")]
    assert re.findall(r"(\d+) waits", printed) == ["2", "2"]


def test_call_time_reports_each_shape(comfy, capsys):
    call_time.main(comfy, ["1x2x64x64", "1x2x96x32x40"])
    assert len(re.findall(r"stock +[\d.]+ ms, through the node [\d.]+x", capsys.readouterr().out)) == 2
