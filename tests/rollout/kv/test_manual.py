import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs/kv.md"


def test_the_manuals_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["first_token"] == 999
    assert names["last_keys"].shape == (100, 8, 128) and (names["last_keys"] == 3).all()
    assert [names[side].cache.free_pages for side in ("prefiller", "decoder")] == [64, 64]
