import re
from pathlib import Path

MANUAL = Path(__file__).parents[3] / "docs/engine.md"


def test_the_manuals_examples_run():
    first, strided = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    names = {}
    exec(first, names)
    assert names["landed"].tobytes()[64:69] == b"hello"
    exec(strided, names)
