"""Make the agent of this process's commands halt at a stage.

A stage is the moment before one change to a file, a lock or a process, or before one frame to the
CLI. The agent lists them in /trip/stages. At its stage it writes /trip/pid, and waits for /trip/go.
"""

from dflashctl.host import connection

HOOK = """
def _arm(stage, os=__import__("os"), time=__import__("time")):
    events = "os.rename os.remove os.mkdir os.rmdir os.link os.symlink os.utime os.kill "
    events = (events + "fcntl.flock subprocess.Popen socket.bind").split()
    notes = os.open("/trip/stages", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    pid = os.open("/trip/pid", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    write, passed = os.write, []

    def reach(name):
        passed.append(name)
        write(notes, name.encode() + b"\\n")
        if len(passed) == stage:
            write(pid, b"%%d" %% os.getpid())
            while not os.path.exists("/trip/go"):
                time.sleep(0.005)

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (event in events or writes) and "bytecode" not in str(arguments[0]):
            reach(event)

    def send(descriptor, data):
        reach("frame")
        return write(descriptor, data)

    os.write = send
    sys.addaudithook(hook)
_arm(%d)
"""


def arm(stage):
    plain, hook = connection.agent_payload, (HOOK % stage).encode()

    def armed(workspace):
        size, _, rest = plain(workspace).partition(b"\n")
        return b"%d\n" % (len(hook) + int(size)) + hook + rest

    connection.agent_payload = armed
