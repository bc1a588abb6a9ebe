"""A job that leaks the variables that its arguments name, in each way that it can, and hangs."""

import ctypes
import os
import sys
import threading
import time

from escapings import BY_BASH, ESCAPINGS

SECRETS = [os.environ[name] for name in sys.argv[1:]]
PR_SET_NAME = 15


def write(text):
    sys.stdout.write(text)
    sys.stdout.flush()


def fail(message):
    raise RuntimeError(message)


def die(name, message):
    thread = threading.Thread(target=fail, args=(message,), name=name)
    thread.start()
    thread.join()


def across(secret, *cuts):
    """Return a line in which the secret lies across each of these offsets."""
    line = ""
    for cut in cuts:
        line = line.ljust(cut - 12, "x") + secret
    return line


ctypes.CDLL(None).prctl(PR_SET_NAME, SECRETS[0].encode())
for step, secret in enumerate(SECRETS * 3, 1):
    write(f"step={step} loss=1.{step} {secret}=0.{step} {secret!r}: {step}.5\n")

for secret in SECRETS:
    name = ESCAPINGS["json"](secret)
    threading.Thread(target=time.sleep, args=(600,), name=secret).start()
    threading.Thread(target=time.sleep, args=(600,), name=name).start()
    die(across(secret, 200), across(name, 150, 300, 400, 500, 600, 1000, 2000))
    die(name, f"{name} " * 2000)

# The reader cuts an unfinished line 32 KiB before its end.
write("x" * 40_000 + SECRETS[0] + "y" * ((1 << 15) - 12))
time.sleep(0.5)
write("\n")

for secret in SECRETS:
    for escape in [*ESCAPINGS.values(), *BY_BASH.values()]:
        write(f"error: {escape(secret)} {ESCAPINGS['json'](escape(secret))}\n")
write(across(SECRETS[0], 500) + "\n")
write(f"the end, unfinished: {SECRETS[0][:-3]}")
time.sleep(600)
