"""The examples in docs/vllm.md."""

import re
from pathlib import Path

_TEXT = (Path(__file__).parents[2] / "docs/vllm.md").read_text()

OFFLINE, ASYNC, COLOCATED = re.findall(r"```python\n(.*?)```", _TEXT, re.DOTALL)
_, _SERVE, _FOLLOW = re.findall(r"```sh\n(.*?)```", _TEXT, re.DOTALL)[0].splitlines()
SERVE = _SERVE.removesuffix(" &")
FOLLOW = _FOLLOW.replace("http://127.0.0.1:8000", "$URL").replace("127.0.0.1:29600", "$STORE")
