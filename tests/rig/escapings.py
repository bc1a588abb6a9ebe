"""The usual ways in which a job escapes a value. Jobs in the tests import this file too."""

import json
import shlex
import subprocess
from urllib.parse import quote, quote_plus


def _bash(script, text, locale="C.UTF-8"):
    argv = ["bash", "-c", script, "bash", text]
    return subprocess.run(argv, env={"LC_ALL": locale}, capture_output=True).stdout.decode()


ESCAPINGS = {
    "plain": str,
    "json": json.dumps,
    "json as UTF-8": lambda text: json.dumps(text, ensure_ascii=False),
    "json of PHP": lambda text: json.dumps(text).replace("/", "\\/"),
    "json of Go": lambda text: json.dumps(text).replace("&", "\\u0026").replace("<", "\\u003c"),
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "shlex": shlex.quote,
    "url": lambda text: quote(text, safe=""),
    "url path": quote,
    "url query": quote_plus,
}
BY_BASH = {
    "%q": lambda text: _bash('printf %q "$1"', text),
    "%q in ASCII": lambda text: _bash('printf %q "$1"', text, "C"),
    "set -x": lambda text: _bash('exec 2>&1; set -x; : "$1"', text),
    "declare": lambda text: _bash('v="$1"; declare -p v', text),
}
