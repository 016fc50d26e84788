"""The examples in docs/vllm.md."""

import re
from pathlib import Path

_TEXT = (Path(__file__).parents[2] / "docs/vllm.md").read_text()

OFFLINE, ASYNC, COLOCATED = re.findall(r"```python\n(.*?)```", _TEXT, re.DOTALL)
SERVE, FOLLOW = re.findall(r"```sh\n(.*?)```", _TEXT, re.DOTALL)[0].splitlines()
